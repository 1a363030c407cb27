"""Each kind of SINGA's computing layers as ours."""

from collections.abc import Callable
from dataclasses import replace

from singax.base.errors import InputError
from singax.importers.protobuf import Message
from singax.importers.settings import note_fields, taken, typed
from singax.importers.singa.builder import Builder, Value
from singax.importers.singa.schema import choice
from singax.importers.translation import table
from singax.job.document import Table

Translator = Callable[..., Value | None]

TRANSLATORS: dict[str, tuple[Translator, int | None]] = {}
"""For each kind, a function of the builder, the layer and its sources, and how many those are."""

_IDLE = "no effect, as in SINGA"
_ACTIVATIONS = {"RELU": "relu", "SIGMOID": "sigmoid", "TANH": "tanh", "STANH": "scaled_tanh"}


def _translates(kind: str, sources: int | None = 1) -> Callable[[Translator], Translator]:
    def register(function: Translator) -> Translator:
        TRANSLATORS[kind] = function, sources
        return function

    return register


def _window(conf: Message, stride: int) -> Table:
    """The square forms win over those for each axis."""
    window = Table(conf.position)
    for key, name, default in (("kernel", "kernel", 3), ("stride", "stride", stride)):
        window.put(key, _size(conf, name, default), conf.at(name))
    if padding := _size(conf, "pad", 0):
        window.put("padding", padding, conf.at("pad"))
    return window


def _size(conf: Message, name: str, default: int) -> int | list[int]:
    sizes = [conf[key] if conf.has(key) else default for key in (f"{name}_y", f"{name}_x")]
    if conf.has(name):
        return int(conf[name])
    return sizes if sizes[0] != sizes[1] else int(sizes[0])


def _image(x: Value) -> Value:
    if x.steps > 1:
        raise InputError("it cannot be unrolled", hint="give it unroll_len: 1")
    if x.shape is not None and len(x.shape) != 3:
        raise InputError(
            f"it needs images, and a row of {x.edge} is {list(x.shape)}",
            hint="give the input layer a shape of channels, height and width",
        )
    return x


def _biased(net: Builder, conf: Message, options: Table, biased: bool) -> Table:
    """In SINGA the listed params decide whether there is a bias."""
    if conf.has("bias_term") and conf.bias_term != biased:
        note_fields(conf, ["bias_term"], net.reading, "the layer's params decide, as in SINGA")
    if not biased:
        options["bias"] = False
    return options


@_translates("conv")
def _convolution(net: Builder, layer: Message, x: Value) -> Value:
    conf = layer.convolution_conf
    note_fields(conf, ["workspace_byte_limit"], net.reading, "a hint only; see train.workspace")
    options = typed("conv", taken(conf, filters="num_filters"))
    window = _window(conf, stride=1)
    options.update(window)
    options.positions.update(window.positions)
    return net.add(_biased(net, conf, options, len(layer.param) > 1), _image(x), images=True)


@_translates("pool")
def _pooling(net: Builder, layer: Message, x: Value) -> Value:
    conf, variant = layer.pooling_conf, layer.type.lower()
    kind = choice(conf, "pool", {"MAX": "max_pool", "AVG": "avg_pool", "AVE": "avg_pool"})
    stride = 1 if net.shared.early or conf.pool == "AVE" else 2
    if not any(map(conf.has, ("stride", "stride_x", "stride_y"))):
        cause = f"taking a stride of {stride}: the default was 1 up to SINGA 0.1, and then 2"
        net.reading.note(cause, conf.position)
    options = typed(kind, _window(conf, stride))
    if (padding := options.get("padding")) and variant == "kpooling":
        # It gives as many windows as with padding, but starts them at the image's corner.
        sizes = padding if isinstance(padding, list) else [padding] * 2
        options["padding"] = [[0, 2 * size] for size in sizes]
    elif padding and variant == "kcudnnpool" and kind == "avg_pool":
        options["count_padding"] = False
    return net.add(options, _image(x), images=True)


@_translates("lrn")
def _local_response(net: Builder, layer: Message, x: Value) -> Value:
    conf = layer.lrn_conf
    if choice(conf, "norm_region", {"ACROSS_CHANNELS": False, "WITHIN_CHANNEL": True}):
        cause = "SINGA normalises across channels whatever this says, and so does the import"
        note_fields(conf, ["norm_region"], net.reading, cause)
    options = taken(conf, size="local_size", alpha="alpha", beta="beta", k="knorm")
    return net.add(typed("lrn", options), _image(x), images=True)


@_translates("batch_norm")
def _batch_norm(net: Builder, layer: Message, x: Value) -> Value:
    layer.skip("bm_conf")
    # SINGA evaluates with the statistics of the last training batch.
    return net.add(net.options("batch_norm", momentum=0.0), _image(x), images=True)


@_translates("dense")
def _inner_product(net: Builder, layer: Message, x: Value) -> Value:
    conf = layer.innerproduct_conf
    options = typed("dense", taken(conf, units="num_output"))
    return net.add(_biased(net, conf, options, len(layer.param) > 1), net.flat(x))


@_translates("dropout")
def _dropout(net: Builder, layer: Message, x: Value) -> Value:
    return net.add(typed("dropout", taken(layer.dropout_conf, rate="dropout_ratio")), x)


@_translates("relu")
def _relu(net: Builder, layer: Message, x: Value) -> Value:
    note_fields(layer.relu_conf, ["negative_slope"], net.reading, _IDLE)
    return net.add(net.options("relu"), x)


@_translates("scaled_tanh")
def _scaled_tanh(net: Builder, layer: Message, x: Value) -> Value:
    note_fields(layer.tanh_conf, ["outer_scale", "inner_scale"], net.reading, _IDLE)
    return net.add(net.options("scaled_tanh"), x)


@_translates("sigmoid")
def _sigmoid(net: Builder, layer: Message, x: Value) -> Value:
    return net.add(net.options("sigmoid"), x)


@_translates("activation")
def _activation(net: Builder, layer: Message, x: Value) -> Value:
    return net.add(net.options(choice(layer.activation_conf, "type", _ACTIVATIONS)), x)


@_translates("softmax")
def _softmax(net: Builder, layer: Message, x: Value) -> Value:
    note_fields(layer.softmax_conf, ["num_softmax_per_instance"], net.reading, _IDLE)
    return net.add(net.options("softmax"), net.flat(x))


def _vocabulary(net: Builder, conf: Message) -> int:
    if not (size := conf.vocab_size or net.shared.vocabulary):
        raise InputError("it needs a vocab_size", conf.position)
    return int(size)


@_translates("one_hot")
def _one_hot(net: Builder, layer: Message, x: Value) -> Value:
    return net.add(net.options("one_hot", classes=_vocabulary(net, layer.onehot_conf)), x)


@_translates("embed")
def _embedding(net: Builder, layer: Message, x: Value) -> Value:
    conf = layer.embedding_conf
    options = typed("embed", taken(conf, units="feature_dim"), vocab=_vocabulary(net, conf))
    return net.flat(net.add(options, x))


@_translates("gru")
def _gru(net: Builder, layer: Message, x: Value) -> Value:
    conf, x, biased = layer.gru_conf, net.flat(x), len(layer.param) > 6
    _biased(net, conf, Table(), biased)
    options = typed("gru", taken(conf, units="dim_hidden"))
    y = net.add(options, x if x.steps > 1 else net.repeated(x, 1))
    params = net.entries[layer.name].setdefault("params", Table(layer.position))
    for name in ["hidden_bias"] + ["bias"] * (not biased):  # these stay 0, as SINGA has none
        params[name] = table(layer.position, frozen=True)
    return y if x.steps > 1 else net.last(y)


@_translates("visible")
def _visible(net: Builder, layer: Message, x: Value) -> Value:
    return net.flat(x)


@_translates("hidden")
def _hidden(net: Builder, layer: Message, x: Value) -> Value:
    conf = layer.rbm_conf
    if not net.shared.contrastive or x.steps > 1:
        raise InputError("an RBM is trained by kCD, and is not unrolled")
    units = {"hidden": "gaussian"} if conf.gaussian else {}
    options = typed("rbm", taken(conf, units="hdim"), **units)
    y = net.add(_biased(net, conf, options, True), x)
    # Twice our loss, so that the objective is the squared error that SINGA shows.
    rebuilt = Value(f"{y.edge}:1", x.shape)
    net.helper(f"{layer.srclayers[0]}_error", "euclidean_loss", rebuilt, x, weight=2.0)
    return y


@_translates("softmax_loss", sources=2)
def _softmax_loss(net: Builder, layer: Message, x: Value, labels: Value) -> None:
    conf, x = layer.softmaxloss_conf, net.flat(x)
    # SINGA adds up the losses of the unrolled copies, and ours is their mean.
    weight = conf.scale * x.steps
    net.add(net.options("softmax_loss", weight=None if weight == 1 else weight), x, labels)
    name = "accuracy" if layer.name == "loss" else f"{layer.name}_accuracy"
    net.helper(name, "accuracy", x, labels, top_k=None if conf.topk == 1 else conf.topk)


@_translates("euclidean_loss", sources=2)
def _euclidean_loss(net: Builder, layer: Message, x: Value, target: Value) -> None:
    pair = (x, target) if x.shape == target.shape else (net.flat(x), net.flat(target))
    net.add(net.options("euclidean_loss"), *pair)


@_translates("accuracy", sources=2)
def _accuracy(net: Builder, layer: Message, x: Value, labels: Value) -> None:
    net.add(typed("accuracy", taken(layer.argsort_conf, top_k="topk")), net.flat(x), labels)


@_translates("argsort")
def _argsort(net: Builder, layer: Message, x: Value) -> Value:
    return net.add(typed("argmax", taken(layer.argsort_conf, top_k="topk")), net.flat(x))


@_translates("output", sources=None)
def _output(net: Builder, layer: Message, *sources: Value) -> None:
    layer.skip("store_conf", "char_rnn_conf")
    cause = f'layer "{layer.name}" is left out: `singax predict` and `generate` write results'
    net.reading.note(cause, layer.position)


@_translates("copy")
def _copy(net: Builder, layer: Message, x: Value) -> Value:
    layer.split_conf.skip("num_splits", "split_num")
    layer.dummy_conf.skip("output")
    return x


def _axis(conf: Message, name: str, x: Value) -> int:
    if conf[name] < 1:
        raise InputError(
            f"{name} {conf[name]} would cut or join batches by hand",
            conf.at(name),
            hint="leave these layers out: partition_dim and cluster.mesh split the batch",
        )
    return int(conf[name]) + x.time_axes


@_translates("slice")
def _slice(net: Builder, layer: Message, x: Value) -> Value:
    conf = layer.slice_conf
    if conf.num_slices == 1:
        conf.skip("slice_dim")
        return x
    options = typed("split", taken(conf, parts="num_slices"), axis=_axis(conf, "slice_dim", x))
    return net.add(options, x)


@_translates("concat", sources=None)
def _concatenation(net: Builder, layer: Message, *sources: Value) -> Value:
    conf = layer.concate_conf
    if conf.has("num_concates") and conf.num_concates != len(sources):
        cause = f"num_concates is {conf.num_concates}, and it has {len(sources)} srclayers"
        raise InputError(cause, conf.at("num_concates"))
    if len(sources) == 1:
        conf.skip("concate_dim")
        return replace(sources[0], label=None)
    return net.add(net.options("concat", axis=_axis(conf, "concate_dim", sources[0])), *sources)
