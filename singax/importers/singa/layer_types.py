"""SINGA's layer types, grouped into kinds: types that differ only in implementation are one kind."""

from singax.importers.protobuf.message import Message
from singax.importers.singa.schema import lookup_enum

_TYPES = {
    "records": "kRecordInput kProtoRecord",
    "csv": "kCSVInput kCSVRecord",
    "shard": "kShardData",
    "lmdb": "kLMDBData",
    "text": "kCharRNN",
    "mnist": "kMnist kMnistImage",
    "image": "kRGBImage kImagePreprocess",
    "label": "kLabel kRNNLabel",
    "prefetch": "kPrefetch",
    "conv": "kConvolution kCConvolution kCudnnConv",
    "pool": "kPooling kCPooling kCudnnPool",
    "dense": "kInnerProduct",
    "lrn": "kLRN kCudnnLRN",
    "batch_norm": "kBM kCudnnBM",
    "dropout": "kDropout",
    "relu": "kReLU",
    "scaled_tanh": "kSTanh kTanh",
    "sigmoid": "kSigmoid",
    "activation": "kActivation kCudnnActivation",
    "softmax": "kSoftmax kCudnnSoftmax",
    "one_hot": "kOneHot",
    "embed": "kEmbedding",
    "gru": "kGRU",
    "visible": "kRBMVis",
    "hidden": "kRBMHid",
    "softmax_loss": "kSoftmaxLoss kCudnnSoftmaxLoss",
    "euclidean_loss": "kEuclideanLoss",
    "accuracy": "kAccuracy",
    "argsort": "kArgSort",
    "output": "kCSVOutput kRecordOutput kCharRNNOutput",
    "slice": "kSlice",
    "concat": "kConcate",
    "copy": "kSplit kBridgeSrc kBridgeDst kDummy",
}
KINDS = {name: kind for kind, names in _TYPES.items() for name in names.split()}

STORES = ("records", "csv", "shard", "lmdb", "text")
"""The kinds of input layer that read files, which SINGA calls stores."""
INPUTS = (*STORES, "mnist", "image", "label", "prefetch")
"""The kinds of layer that become the job's ``data`` section."""
LABELLED = ("softmax_loss", "accuracy")
"""The kinds of layer whose second source gives labels."""


def kind_of(layer: Message) -> str | None:
    """The kind of a SINGA layer, such as ``conv`` for ``kCudnnConv``, or None if it is unknown."""
    return lookup_enum(layer.type, KINDS)


def subject(layer: Message) -> str:
    """How an error message refers to a SINGA layer."""
    return f'layer "{layer.name}" ({layer.user_type or layer.type})'
