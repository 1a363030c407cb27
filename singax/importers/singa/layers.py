"""The rules that translate each kind of SINGA's computing layers to singax layers."""

from collections.abc import Callable
from dataclasses import replace

from singax.base.errors import InputError
from singax.importers.builder import table, with_type
from singax.importers.protobuf.fields import copy_fields, note_ignored
from singax.importers.protobuf.message import Message
from singax.importers.singa.layer_context import LayerContext, Value
from singax.importers.singa.schema import read_enum
from singax.job.document import Table

Translator = Callable[..., Value | None]

TRANSLATORS: dict[str, tuple[Translator, int | None]] = {}
"""For each layer kind: its rule, ``rule(ctx, layer, *sources)``, and how many sources it takes."""

_NO_EFFECT = "no effect, as in SINGA"
_ACTIVATIONS = {"RELU": "relu", "SIGMOID": "sigmoid", "TANH": "tanh", "STANH": "scaled_tanh"}


def _translates(kind: str, sources: int | None = 1) -> Callable[[Translator], Translator]:
    """Register the rule for a layer kind that takes so many ``sources``; None is any number."""

    def register(function: Translator) -> Translator:
        TRANSLATORS[kind] = function, sources
        return function

    return register


def _window(conf: Message, stride: int) -> Table:
    """The ``kernel``, ``stride`` and ``padding`` options of a SINGA convolution or pooling layer."""
    window = Table(conf.position)
    for name, default in (("kernel", 3), ("stride", stride)):
        window.put(name, _size(conf, name, default), conf.at(name))
    if padding := _size(conf, "pad", 0):
        window.put("padding", padding, conf.at("pad"))
    return window


def _size(conf: Message, name: str, default: int) -> int | list[int]:
    """Read a window size, for which ``name`` wins over ``<name>_y`` and ``<name>_x``."""
    sizes = [conf[key] if conf.has(key) else default for key in (f"{name}_y", f"{name}_x")]
    if conf.has(name):
        return int(conf[name])
    return sizes if sizes[0] != sizes[1] else int(sizes[0])


def _require_images(x: Value) -> Value:
    if x.steps > 1:
        raise InputError("it cannot be unrolled", hint="give it unroll_len: 1")
    if x.shape is not None and len(x.shape) != 3:
        raise InputError(
            f"it needs images, and a row of {x.edge} is {list(x.shape)}",
            hint="give the input layer a shape of channels, height and width",
        )
    return x


def _with_bias_option(ctx: LayerContext, conf: Message, options: Table, biased: bool) -> Table:
    """Add ``bias: false`` unless ``biased``. In SINGA the params decide, not ``bias_term``."""
    if conf.has("bias_term") and conf.bias_term != biased:
        note_ignored(conf, ["bias_term"], ctx.request, "the layer's params decide, as in SINGA")
    if not biased:
        options["bias"] = False
    return options


@_translates("conv")
def _convolution(ctx: LayerContext, layer: Message, x: Value) -> Value:
    conf = layer.convolution_conf
    note_ignored(conf, ["workspace_byte_limit"], ctx.request, "a hint only; see train.workspace")
    options = with_type("conv", copy_fields(conf, filters="num_filters"))
    window = _window(conf, stride=1)
    options.update(window)
    options.positions.update(window.positions)
    return ctx.add(
        _with_bias_option(ctx, conf, options, len(layer.param) > 1), _require_images(x), images=True
    )


@_translates("pool")
def _pooling(ctx: LayerContext, layer: Message, x: Value) -> Value:
    conf, implementation = layer.pooling_conf, layer.type.lower()
    kind = read_enum(conf, "pool", {"MAX": "max_pool", "AVG": "avg_pool", "AVE": "avg_pool"})
    stride = 1 if ctx.net.early_dialect or conf.pool == "AVE" else 2
    if not any(map(conf.has, ("stride", "stride_x", "stride_y"))):
        cause = f"taking a stride of {stride}: the default was 1 up to SINGA 0.1, and then 2"
        ctx.request.note(cause, conf.position)
    options = with_type(kind, _window(conf, stride))
    if (padding := options.get("padding")) and implementation == "kpooling":
        # kPooling makes as many windows as with padding, but starts them at the image's corner.
        sizes = padding if isinstance(padding, list) else [padding] * 2
        options["padding"] = [[0, 2 * size] for size in sizes]
    elif padding and implementation == "kcudnnpool" and kind == "avg_pool":
        options["count_padding"] = False
    return ctx.add(options, _require_images(x), images=True)


@_translates("lrn")
def _local_response(ctx: LayerContext, layer: Message, x: Value) -> Value:
    conf = layer.lrn_conf
    if read_enum(conf, "norm_region", {"ACROSS_CHANNELS": False, "WITHIN_CHANNEL": True}):
        cause = "SINGA normalises across channels whatever this says, and so does the import"
        note_ignored(conf, ["norm_region"], ctx.request, cause)
    options = copy_fields(conf, size="local_size", alpha="alpha", beta="beta", k="knorm")
    return ctx.add(with_type("lrn", options), _require_images(x), images=True)


@_translates("batch_norm")
def _batch_norm(ctx: LayerContext, layer: Message, x: Value) -> Value:
    layer.skip("bm_conf")
    # SINGA evaluates with the statistics of the last training batch.
    return ctx.add(ctx.options("batch_norm", momentum=0.0), _require_images(x), images=True)


@_translates("dense")
def _inner_product(ctx: LayerContext, layer: Message, x: Value) -> Value:
    conf = layer.innerproduct_conf
    options = with_type("dense", copy_fields(conf, units="num_output"))
    return ctx.add(_with_bias_option(ctx, conf, options, len(layer.param) > 1), ctx.flat(x))


@_translates("dropout")
def _dropout(ctx: LayerContext, layer: Message, x: Value) -> Value:
    return ctx.add(with_type("dropout", copy_fields(layer.dropout_conf, rate="dropout_ratio")), x)


@_translates("relu")
def _relu(ctx: LayerContext, layer: Message, x: Value) -> Value:
    note_ignored(layer.relu_conf, ["negative_slope"], ctx.request, _NO_EFFECT)
    return ctx.add(ctx.options("relu"), x)


@_translates("scaled_tanh")
def _scaled_tanh(ctx: LayerContext, layer: Message, x: Value) -> Value:
    note_ignored(layer.tanh_conf, ["outer_scale", "inner_scale"], ctx.request, _NO_EFFECT)
    return ctx.add(ctx.options("scaled_tanh"), x)


@_translates("sigmoid")
def _sigmoid(ctx: LayerContext, layer: Message, x: Value) -> Value:
    return ctx.add(ctx.options("sigmoid"), x)


@_translates("activation")
def _activation(ctx: LayerContext, layer: Message, x: Value) -> Value:
    return ctx.add(ctx.options(read_enum(layer.activation_conf, "type", _ACTIVATIONS)), x)


@_translates("softmax")
def _softmax(ctx: LayerContext, layer: Message, x: Value) -> Value:
    note_ignored(layer.softmax_conf, ["num_softmax_per_instance"], ctx.request, _NO_EFFECT)
    return ctx.add(ctx.options("softmax"), ctx.flat(x))


def _vocabulary(ctx: LayerContext, conf: Message) -> int:
    if not (size := conf.vocab_size or ctx.net.vocabulary):
        raise InputError("it needs a vocab_size", conf.position)
    return int(size)


@_translates("one_hot")
def _one_hot(ctx: LayerContext, layer: Message, x: Value) -> Value:
    return ctx.add(ctx.options("one_hot", classes=_vocabulary(ctx, layer.onehot_conf)), x)


@_translates("embed")
def _embedding(ctx: LayerContext, layer: Message, x: Value) -> Value:
    conf = layer.embedding_conf
    options = with_type(
        "embed", copy_fields(conf, units="feature_dim"), vocab=_vocabulary(ctx, conf)
    )
    return ctx.flat(ctx.add(options, x))


@_translates("gru")
def _gru(ctx: LayerContext, layer: Message, x: Value) -> Value:
    conf, x, biased = layer.gru_conf, ctx.flat(x), len(layer.param) > 6
    _with_bias_option(ctx, conf, Table(), biased)
    options = with_type("gru", copy_fields(conf, units="dim_hidden"))
    y = ctx.add(options, x if x.steps > 1 else ctx.repeated(x, 1))
    params = ctx.builder.entries[layer.name].setdefault("params", Table(layer.position))
    absent = ["hidden_bias"] if biased else ["hidden_bias", "bias"]
    for name in absent:  # SINGA has no such params, so they stay 0
        params[name] = table(layer.position, frozen=True)
    return y if x.steps > 1 else ctx.last(y)


@_translates("visible")
def _visible(ctx: LayerContext, layer: Message, x: Value) -> Value:
    return ctx.flat(x)


@_translates("hidden")
def _hidden(ctx: LayerContext, layer: Message, x: Value) -> Value:
    conf = layer.rbm_conf
    if not ctx.net.contrastive or x.steps > 1:
        raise InputError("an RBM is trained by kCD, and is not unrolled")
    units = {"hidden": "gaussian"} if conf.gaussian else {}
    options = with_type("rbm", copy_fields(conf, units="hdim"), **units)
    y = ctx.add(_with_bias_option(ctx, conf, options, True), x)
    # Twice euclidean_loss, so that the objective is the squared error that SINGA shows.
    rebuilt = Value(f"{y.edge}:1", x.shape)
    ctx.add_extra(f"{layer.srclayers[0]}_error", "euclidean_loss", rebuilt, x, weight=2.0)
    return y


@_translates("softmax_loss", sources=2)
def _softmax_loss(ctx: LayerContext, layer: Message, x: Value, labels: Value) -> None:
    conf, x = layer.softmaxloss_conf, ctx.flat(x)
    # SINGA adds up the losses of the unrolled copies, and softmax_loss takes their mean.
    weight = conf.scale * x.steps
    ctx.add(ctx.options("softmax_loss", weight=None if weight == 1 else weight), x, labels)
    name = "accuracy" if layer.name == "loss" else f"{layer.name}_accuracy"
    ctx.add_extra(name, "accuracy", x, labels, top_k=None if conf.topk == 1 else conf.topk)


@_translates("euclidean_loss", sources=2)
def _euclidean_loss(ctx: LayerContext, layer: Message, x: Value, target: Value) -> None:
    pair = (x, target) if x.shape == target.shape else (ctx.flat(x), ctx.flat(target))
    ctx.add(ctx.options("euclidean_loss"), *pair)


@_translates("accuracy", sources=2)
def _accuracy(ctx: LayerContext, layer: Message, x: Value, labels: Value) -> None:
    ctx.add(
        with_type("accuracy", copy_fields(layer.argsort_conf, top_k="topk")), ctx.flat(x), labels
    )


@_translates("argsort")
def _argsort(ctx: LayerContext, layer: Message, x: Value) -> Value:
    return ctx.add(with_type("argmax", copy_fields(layer.argsort_conf, top_k="topk")), ctx.flat(x))


@_translates("output", sources=None)
def _output(ctx: LayerContext, layer: Message, *sources: Value) -> None:
    layer.skip("store_conf", "char_rnn_conf")
    cause = f'layer "{layer.name}" is left out: `singax predict` and `generate` write results'
    ctx.request.note(cause, layer.position)


@_translates("copy")
def _copy(ctx: LayerContext, layer: Message, x: Value) -> Value:
    layer.split_conf.skip("num_splits", "split_num")
    layer.dummy_conf.skip("output")
    return x


def _axis(conf: Message, name: str, x: Value) -> int:
    """The axis along which a slice or concat layer works, counting the time axis if there is one."""
    if conf[name] < 1:
        raise InputError(
            f"{name} {conf[name]} would cut or join batches by hand",
            conf.at(name),
            hint="leave these layers out: partition_dim and cluster.mesh split the batch",
        )
    return int(conf[name]) + x.time_axes


@_translates("slice")
def _slice(ctx: LayerContext, layer: Message, x: Value) -> Value:
    conf = layer.slice_conf
    if conf.num_slices == 1:
        conf.skip("slice_dim")
        return x
    options = with_type(
        "split", copy_fields(conf, parts="num_slices"), axis=_axis(conf, "slice_dim", x)
    )
    return ctx.add(options, x)


@_translates("concat", sources=None)
def _concatenation(ctx: LayerContext, layer: Message, *sources: Value) -> Value:
    conf = layer.concate_conf
    if conf.has("num_concates") and conf.num_concates != len(sources):
        cause = f"num_concates is {conf.num_concates}, and it has {len(sources)} srclayers"
        raise InputError(cause, conf.at("num_concates"))
    if len(sources) == 1:
        conf.skip("concate_dim")
        return replace(sources[0], label=None)
    return ctx.add(ctx.options("concat", axis=_axis(conf, "concate_dim", sources[0])), *sources)
