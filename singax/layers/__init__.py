"""The layers, one file per family, and what it takes to write one. `layer.py` has the contract."""

from singax.layers.activations import (
    Abs,
    Activation,
    Clamp,
    Elu,
    Exp,
    Gelu,
    LeakyRelu,
    Log,
    Power,
    Prelu,
    Relu,
    ScaledTanh,
    Sigmoid,
    Silu,
    Softmax,
    Softplus,
    Tanh,
    Threshold,
)
from singax.layers.affine import Bias, Scale
from singax.layers.attention import Attention
from singax.layers.conv import Conv, ConvTranspose
from singax.layers.dense import Dense
from singax.layers.dropout import Dropout
from singax.layers.embed import Embed, OneHot, PositionEmbed
from singax.layers.initializers import INITIALIZERS, Initializer, register_initializer
from singax.layers.layer import LAYERS, Context, Indices, Layer, Param, State, register_layer
from singax.layers.losses import (
    ContrastiveLoss,
    EuclideanLoss,
    HingeLoss,
    HuberLoss,
    InfogainLoss,
    MseLoss,
    SigmoidLoss,
    SoftmaxLoss,
)
from singax.layers.measure import Loss, Metric, mean_of
from singax.layers.merge import Add, Concat, Eltwise
from singax.layers.metrics import F1, R2, Accuracy, Auc, Mae, Perplexity, Precision, Recall
from singax.layers.norm import BatchNorm, GroupNorm, LayerNorm, Lrn, Mvn, RmsNorm
from singax.layers.pool import AvgPool, GlobalAvgPool, GlobalMaxPool, MaxPool, Spp
from singax.layers.rbm import Rbm
from singax.layers.recurrent import Gru, Lstm, Rnn
from singax.layers.reduction import Argmax, Reduction
from singax.layers.reshape import Flatten, Permute, Reshape, Slice, Split, Tile
from singax.layers.resize import Crop, Pad, Upsample
from singax.layers.sequence import Last, Mask

__all__ = [
    "F1",
    "INITIALIZERS",
    "LAYERS",
    "R2",
    "Abs",
    "Accuracy",
    "Activation",
    "Add",
    "Argmax",
    "Attention",
    "Auc",
    "AvgPool",
    "BatchNorm",
    "Bias",
    "Clamp",
    "Concat",
    "Context",
    "ContrastiveLoss",
    "Conv",
    "ConvTranspose",
    "Crop",
    "Dense",
    "Dropout",
    "Eltwise",
    "Elu",
    "Embed",
    "EuclideanLoss",
    "Exp",
    "Flatten",
    "Gelu",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "Gru",
    "HingeLoss",
    "HuberLoss",
    "Indices",
    "InfogainLoss",
    "Initializer",
    "Last",
    "Layer",
    "LayerNorm",
    "LeakyRelu",
    "Log",
    "Loss",
    "Lrn",
    "Lstm",
    "Mae",
    "Mask",
    "MaxPool",
    "Metric",
    "MseLoss",
    "Mvn",
    "OneHot",
    "Pad",
    "Param",
    "Permute",
    "Perplexity",
    "PositionEmbed",
    "Power",
    "Precision",
    "Prelu",
    "Rbm",
    "Recall",
    "Reduction",
    "Relu",
    "Reshape",
    "RmsNorm",
    "Rnn",
    "Scale",
    "ScaledTanh",
    "Sigmoid",
    "SigmoidLoss",
    "Silu",
    "Slice",
    "Softmax",
    "SoftmaxLoss",
    "Softplus",
    "Split",
    "Spp",
    "State",
    "Tanh",
    "Threshold",
    "Tile",
    "Upsample",
    "mean_of",
    "register_initializer",
    "register_layer",
]
