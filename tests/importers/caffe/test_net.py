import logging
import math
import random
from pathlib import Path

import jax
import numpy as np
import pytest
from importers.caffe.caffe_nets import Imported, close, dense, layer, normal, prototxt
from small_jobs import ROOT, refusal, write

import singax
from singax.base.errors import InputError
from singax.importers.caffe.rules import RULES
from singax.importers.caffe.schema import SCHEMA
from singax.layers import Activation

X = normal(2, 3, 4, 5)
CONV = "convolution_param { num_output: 4 kernel_size: 3 pad: 1 }"
IN_PLACE = dense("ip", "data", 3) + layer("ReLU", "relu", "ip", "ip")


def graph(text, **options):
    return singax.load_job(prototxt(text), **options).net


def names(net, phase):
    return [node.name for node in net if phase in node.phases]


def test_both_syntaxes_give_the_same_graph():
    old = """
        input: "data" input_dim: 2 input_dim: 3 input_dim: 4 input_dim: 5
        layers { name: "ip" type: INNER_PRODUCT bottom: "data" top: "ip" blobs_lr: 1 blobs_lr: 2
                 weight_decay: 1 weight_decay: 0 inner_product_param { num_output: 3 } }
        layers { name: "relu" type: RELU bottom: "ip" top: "ip" }
    """
    rates = "param { lr_mult: 1 } param { lr_mult: 2 decay_mult: 0 }"
    new = graph(dense("ip", "data", 3, rates) + layer("ReLU", "relu", "ip", "ip"))
    assert singax.load_job(write("old.prototxt", old)).net == new
    assert new.by_name["ip"].params["bias"] == singax.ParamOptions(lr_mult=2, decay_mult=0)


def test_a_blob_name_wins_and_means_its_final_value_also_in_a_stored_job():
    text = IN_PLACE + layer("Slice", "cut", "ip", "a b c") + layer("Power", "double", "c", "d")
    net = Imported(text, {"ip": [normal(3, 60), normal(3)]}, data=X)
    raw = X.reshape(2, -1) @ normal(3, 60).T + normal(3)
    blob, own, piece, by_layer = net.outputs("ip", "ip:0", "b", "double")
    close(own, raw)
    close(blob, np.maximum(raw, 0))
    close(np.hstack([piece, by_layer]), blob[:, 1:])
    net.job.save("job.yaml")
    assert singax.load_job("job.yaml").net == net.job.net


def test_names_that_mean_something_else_here_are_changed():
    text = layer("Scale", "data/scale", "data", "s") + layer("Bias", "data", "data", "b")
    text += (
        layer("TanH", "t", "s", "t:1")
        + layer("TanH", "t", "b", "u")
        + layer("Eltwise", "", "t:1 u", "sum")
    )
    net = Imported(text, {"data/scale": [[1, 2, 3]], "data": [[4, 5, 6]]}, data=X)
    along = np.arange(1, 7).reshape(2, 3, 1, 1)
    close(net.outputs("sum"), np.tanh(X * along[0]) + np.tanh(X + along[1]))


@pytest.mark.parametrize(
    ("options", "training", "testing"),
    [
        ({}, "train plain", "test plain"),
        ({"stages": ["a"]}, "train", "test"),
        ({"stages": ["a", "b"], "level": 2}, "train both deep", "test both deep"),
        ({"level": 4}, "train plain", "test plain"),
    ],
)
def test_rules_choose_the_layers_by_phase_stage_and_level(options, training, testing):
    rules = {
        "train": "include { phase: TRAIN }",
        "test": "exclude { phase: TRAIN }",
        "plain": 'include { not_stage: "a" }',
        "both": 'include { stage: "a" stage: "b" } include { stage: "c" }',
        "deep": "include { min_level: 1 max_level: 3 }",
    }
    net = graph("".join(layer("TanH", k, "data", more=v) for k, v in rules.items()), **options)
    assert (names(net, "train"), names(net, "test")) == (training.split(), testing.split())


def test_a_layer_of_one_phase_changes_what_the_next_reads():
    text = layer("TanH", "t", "data") + layer("AbsVal", "abs", "t", "t", "include { phase: TRAIN }")
    net = Imported(text + layer("Exp", "exp", "t"), data=X)
    close(net.outputs("exp", phase="train"), np.exp(abs(np.tanh(X))))
    close(net.outputs("exp"), np.exp(np.tanh(X)))


def test_named_parameters_are_shared_and_any_sharer_may_give_the_rate():
    text = dense("down", "data", 7, 'param { name: "w" } param { lr_mult: 0 }')
    text += dense("up", "down", 60, 'param { name: "w" lr_mult: 3 }', "transpose: true")
    weight = normal(7, 60)
    net = Imported(text, {"down": [weight, np.zeros(7)], "up": [weight, np.zeros(60)]}, data=X)
    close(net.outputs("up"), X.reshape(2, -1) @ weight.T @ weight)
    table = net.net.parameters
    assert list(table) == ["down.weight", "down.bias", "up.bias"]
    assert table["down.weight"].lr_mult == 3 and table["down.bias"].frozen


def test_testing_uses_the_trained_weights_when_their_owner_is_absent():
    named = 'param { name: "w" }'
    text = dense("left", "data", 2, named + " include { phase: TRAIN }")
    text += dense("right", "data", 2, named) + dense(
        "probe", "data", 2, named + " exclude { phase: TRAIN }"
    )
    net = singax.compile(
        graph(text + layer("TanH", "t", "right", "right", "include { phase: TEST }")),
        {"data": (3, 4, 5)},
    )
    assert [name for name in net.parameters if name.endswith("weight")] == ["left.weight"]


def test_a_separate_test_net_has_the_sharing_of_the_training_net():
    def towers(more, kind):
        text = (
            dense("left", "data", 2, more) + layer(kind, "t", "data") + dense("right", "t", 2, more)
        )
        return prototxt(text + layer("EuclideanLoss", "loss", "left right")).read_text()

    write("train.prototxt", towers('param { name: "w" }', "TanH"))
    write(
        "test.prototxt",
        towers("", "ReLU")
        .replace('top: "right"', 'top: "r"')
        .replace('bottom: "right"', 'bottom: "r"'),
    )
    solver = 'train_net: "train.prototxt" test_net: "test.prototxt" test_iter: 1 test_interval: 1'
    job = singax.load_job(
        write("solver.prototxt", solver + ' base_lr: 1 lr_policy: "fixed" max_iter: 1')
    )
    assert "right.weight" not in singax.compile(job).parameters


@pytest.mark.parametrize(
    ("kind", "filler", "std"),
    [
        ("Convolution", 'type: "xavier"', math.sqrt(1 / 27)),
        ("Convolution", 'type: "msra" variance_norm: FAN_OUT', math.sqrt(2 / 2700)),
        ("Deconvolution", 'type: "xavier"', math.sqrt(1 / 900)),
        ("Deconvolution", 'type: "msra" variance_norm: FAN_OUT', math.sqrt(2 / 27)),
        ("Convolution", 'type: "gaussian" std: 2 sparse: 75', 1),
        ("Convolution", 'type: "uniform"', math.sqrt(1 / 12)),
        ("Convolution", "", 0),
    ],
)
def test_fillers_take_their_fans_from_caffes_blob(kind, filler, std):
    group = 3 if kind == "Deconvolution" else 1
    block = f"num_output: 300 kernel_size: 3 group: {group} weight_filler {{ {filler} }}"
    net = graph(layer(kind, "c", "data", more=f"convolution_param {{ {block} }}"))
    params, _ = singax.compile(net, {"data": (3, 4, 5)}).init(jax.random.key(0))
    assert params["c.weight"].std() == pytest.approx(std, rel=0.06)


def test_all_that_is_unsupported_comes_in_one_message_with_its_lines():
    text = layer("Normalize", "norm", "data") + layer("PriorBox", "boxes", "norm")
    text += layer("Pooling", "p", "boxes", more="pooling_param { kernel_size: 2 ceil_mode: false }")
    text += layer("Pooling", "q", "p", more="pooling_param { kernel_size: 2 pool: STOCHASTIC }")
    text += layer("Python", "py", "q", more='python_param { module: "m" layer: "Mine" }')
    message = refusal(graph, text + layer("Filter", "f", "q py"))
    found = [line for line in message.splitlines() if line.startswith("net.prototxt:")]
    causes = ["(Normalize)", "(PriorBox)", '"ceil_mode"', "stochastic", "(Python)", "(Filter)"]
    assert len(found) == len(causes) and "--map-layer Mine=TYPE" in message
    for number, (line, cause) in enumerate(zip(found, causes, strict=True), 2):
        assert line.startswith(f"net.prototxt:{number}: ") and cause in line


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (layer("ReLU", "r", "dtaa"), 'did you mean "data"'),
        (layer("Relu", "r", "data"), 'did you mean "ReLU"'),
        (layer("ReLU", "r", "data data"), "takes 1 bottom(s), not 2"),
        (layer("ReLU", "r", "data", more="param {}"), "1 param blocks for 0 blob(s)"),
        (layer("ReLU", "r", "data", more="blobs { data: 1 }"), '"blobs" is not supported'),
        (layer("ReLU", "r", "data", more="include {} exclude {}"), "both include and exclude"),
        (layer("Convolution", "c", "data"), "needs num_output"),
        (layer("Convolution", "c", "data", more=CONV.replace("3", "30")), "window of [30, 30]"),
        (layer("Convolution", "c", "data", more=CONV.replace("1", "1 pad_h: 1")), "both pad and"),
        (layer("Pooling", "p", "data", more="pooling_param { kernel_size: 1 stride: 2 }"), "void"),
        (layer("Softmax", "s", "data", more="softmax_param { axis: 4 }"), "axis 4 is not"),
        (layer("Dropout", "d", "data", more="phase: TRAIN"), "outside training"),
        (dense("ip", "data", 2_000_000_000), "past the limit"),
        (dense("ip", "data", 2, "", 'weight_filler { type: "xaver" }'), 'did you mean "xavier"'),
        (dense("ip", "data", 2, "", 'weight_filler { type: "uniform" min: 2 }'), "impossible"),
        (dense("ip", "data", 2, "param { lr_mult: -1 }"), "lr_mult"),
        (dense("ip", "data", 2, 'param { name: "w" } param { name: "w" }'), "one shape"),
        ('layers { layer { name: "c" type: "conv" } }', "first syntax"),
    ],
)
def test_a_mistake_is_refused_at_its_line(text, cause):
    message = refusal(graph, text)
    assert message.startswith("net.prototxt:2: ") and cause in message


def test_hints_and_idle_fields_are_reported_once(caplog):
    block = CONV.replace("}", 'engine: CUDNN weight_filler { type: "xavier" std: 0.1 } }')
    text = layer("Convolution", "a", "data", more=block) + layer(
        "Convolution", "b", "a", more=block
    )
    with caplog.at_level(logging.INFO, "singax"):
        graph(text + layer("ReLU", "r", "b", more="lrn_param { alpha: 1 }"))
    said = [message for message in caplog.messages if "net.prototxt:" in message]
    assert len(said) == 3
    for cause in ("2: engine is only a hint", "2: weight_filler.std has no", "4: lrn_param has no"):
        assert any(cause in message for message in said)


@pytest.mark.parametrize(
    "kind, block",
    [
        ("Input", 'image_data_param { source: "list.txt" batch_size: 9 }'),
        ("Input", "convolution_param { weight_filler { std: 1 } }"),
        ("DummyData", "transform_param { scale: 2 }"),
    ],
)
def test_an_unused_block_of_a_data_layer_gets_a_note(kind, block, caplog):
    own = "input_param" if kind == "Input" else "dummy_data_param"
    Path("net.prototxt").write_text(
        f'layer {{ type: "{kind}" top: "data" {own} {{ shape {{ dim: 2 dim: 3 }} }}\n{block} }}\n'
        + layer("ReLU", "r", "data")
    )
    with caplog.at_level(logging.INFO, "singax"):
        assert singax.load_job("net.prototxt").train.batch_size == 2
    assert f"note: net.prototxt:2: {block.split()[0]} has no effect on this {kind}" in caplog.text


def test_until_leaves_out_what_the_blob_does_not_need():
    text = (
        layer("Fork", "side", "data") + IN_PLACE + layer("Detect", "boxes", "ip side", more="x: 1")
    )
    assert names(graph(text, until="ip"), "test") == ["ip_flatten", "ip", "relu"]
    assert 'did you mean "relu"' in refusal(graph, text, until="rellu")


def test_a_foreign_layer_is_mapped_with_its_settings():
    @singax.register_layer("first_channel")
    class FirstChannel(Activation):
        factor: float

        def function(self, x):
            return self.factor * x[:, 0]

    python = "python_param { module: 'm' layer: 'First' param_str: '{\"factor\": 2}' }"
    text = layer("Python", "py", "data", more=python) + layer("ReLU6", "six", "data")
    text += layer("Upsample", "up", "data", more="upsample_param { scale: 3 }")
    text += layer("DepthwiseConvolution", "dw", "data", more=CONV)
    mapping = {"m.First": "first_channel", "six": "{type: clamp, min: 0, max: 0.6}"}
    mapping |= {"Upsample": "upsample", "DepthwiseConvolution": "Convolution"}
    blobs = {"dw": [np.zeros((4, 3, 3, 3)), np.ones(4)]}
    outputs = Imported(text, blobs, options={"layers": mapping}, data=X).outputs(
        "py", "six", "up", "dw"
    )
    wanted = [2 * X[:, 0], X.clip(0, 0.6), X.repeat(3, 2).repeat(3, 3), np.ones((2, 4, 4, 5))]
    for ours, expected in zip(outputs, wanted, strict=True):
        close(ours, expected)
    assert 'unknown key "scale"' in refusal(graph, text, layers=mapping | {"Upsample": "relu"})


@pytest.mark.slow
def test_random_layers_are_translated_or_refused_but_never_crash():
    rng, fields = random.Random(0), SCHEMA.message_class("LayerParameter").DESCRIPTOR.fields_by_name
    blocks = {name.replace("_", ""): field for name, field in fields.items() if field.message_type}
    shared = {"Deconvolution": "convolution", "LSTM": "recurrent", "RNN": "recurrent"}

    def value(field):
        if field.message_type:
            chosen = (f for f in field.message_type.fields if rng.random() < 0.4)
            return "{ " + " ".join(f"{f.name}: {value(f)}" for f in chosen) + " }"
        if field.enum_type:
            return rng.choice(field.enum_type.values).name
        choices = {field.TYPE_BOOL: [0, 1], field.TYPE_STRING: ['"xavier"', '"bilinear"']}
        signed = [] if field.type == field.TYPE_UINT32 else [-1, -2]
        return rng.choice(choices.get(field.type, [0, 1, 1, 2, 2, 3, 2**31 - 1, *signed]))

    translated = 0
    for kind, rule in list(RULES.items()) * 4:
        block = blocks.get(shared.get(kind, kind.lower()) + "param", fields["loss_param"])
        bottoms = " ".join(rng.choices("abcd", k=rule.bottoms[0] + (rng.random() < 0.2)))
        text = layer(kind, "x", bottoms, more=f"{block.name} {value(block)}")
        try:
            singax.load_job(prototxt(text, a=(2, 3, 4, 4), b=(2, 3), c=(2,), d=(2, 1, 1)))
            translated += 1
        except InputError as error:
            assert str(error).startswith("net.prototxt:2: "), text
    assert translated > 40


def test_the_manual_lists_every_type():
    page = (ROOT / "docs/caffe.md").read_text()
    assert [kind for kind in RULES if f"`{kind}`" not in page] == []
