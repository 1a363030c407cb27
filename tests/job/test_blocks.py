import jax
import numpy as np
import pytest
from small_jobs import ROOT, refusal, write

import singax

HEAD = "data: {train: {type: random, shape: [4]}}\ntrain: {epochs: 1}\n"


def load(text):
    return singax.load_job(write("job.yaml", HEAD + text))


def test_resnet20_has_the_published_size():
    net = singax.compile(ROOT / "configs/resnet20.yaml")
    assert sum(np.prod(p.shape) for p in net.parameters.values()) == 272_474
    assert net.parameters["stage3/down/a/conv.weight"].shape == (3, 3, 32, 64)


def test_repeats_chain_and_inner_names_are_local():
    job = load(
        """
blocks:
  residual:
    args: {units: 4}
    layers: [{name: fc, type: dense, units: $units}, {type: add, from: [fc, input, "input:1"]}]
net:
  - {name: fc, type: dense, units: 4}
  - {name: r, type: residual, from: [fc, x], repeat: 2}
  - {name: end, type: add, from: [r, r/0, fc]}
"""
    )
    assert {node.name: node.inputs for node in singax.compile(job).phases["train"]} == {
        "fc": ("x",),
        "r/0/fc": ("fc",),
        "r/0/add": ("r/0/fc", "fc", "x"),
        "r/1/fc": ("r/0/add",),
        "r/1/add": ("r/1/fc", "r/0/add", "x"),
        "end": ("r/1/add", "r/0/add", "fc"),
    }


def test_a_second_use_can_share_all_of_the_first_including_its_own_ties():
    job = load(
        """
blocks:
  tower:
    - {name: a, type: dense, units: 3, params: {weight: {lr_mult: 2}}}
    - batch_norm
    - {name: b, type: dense, units: 4, params: {weight: {share: a.weight, transpose: true}}}
net: [{name: left, type: tower}, {name: right, type: tower, from: x, share: left}]
"""
    )
    net = singax.compile(job)
    params, state = net.init(jax.random.key(0))
    assert all(name.startswith("left/") for name in [*params, *state])
    outputs, _ = net.apply(params, state, {"x": np.eye(4)}, layers=["left", "right"])
    np.testing.assert_array_equal(outputs["left"], outputs["right"])
    job.save("flat.yaml")
    assert singax.load_job("flat.yaml") == job


def test_settings_of_a_use_reach_its_layers():
    job = load(
        "blocks: {b: [relu, tanh]}\n"
        "net: [{type: b, repeat: 2, remat: true, frozen: true, phases: train}]"
    )
    assert [node.remat for node in job.net] == ["b/0", "b/0", "b/1", "b/1"]
    assert all(node.frozen and node.phases == ("train",) for node in job.net)


BLOCK = "blocks:\n  b:\n    args: [units]\n    layers: [{type: dense, units: $units}]\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (BLOCK + "net: [b]", 'the argument "units" is missing'),
        (BLOCK + "net: [{type: b, unit: 3}]", 'no argument "unit"\n'),
        (
            BLOCK + "net: [{type: b, units: a}]",
            'job.yaml:7: layer "b/dense" (dense): units should be',
        ),
        ("blocks: {b: [{type: dense, units: $n}]}\nnet: [b]", "$n is not among its args"),
        ("blocks: {b: {args: [n], layers: [relu]}}\nnet: [relu]", '"n" is never used'),
        ("blocks: {b: [b]}\nnet: [b]", "a block uses itself"),
        ("blocks: {relu: [tanh]}\nnet: [relu]", "a layer type has the same name"),
        ("net: [{type: relu, repeat: 2000000000}]", "more than 20,000 layers"),
        (
            "blocks: {b: [{type: relu, repeat: 9999}]}\nnet: [{type: b, repeat: 9999}]",
            "more than 20,000",
        ),
    ],
)
def test_mistakes_in_blocks(text, expected):
    assert expected in refusal(load, text)


def test_a_blocks_input_is_the_layer_above_in_each_phase():
    job = load(
        "blocks: {b: [tanh, {type: add, from: [tanh, input]}]}\n"
        "net: [relu, {type: dropout, phases: train}, b]"
    )
    phases = singax.compile(job).phases
    assert [phases[p].by_name["b/add"].inputs[1] for p in ("train", "test")] == ["dropout", "relu"]


def test_an_argument_may_be_called_channels():
    job = write(
        "job.yaml",
        """\
        data: {train: {type: random, shape: [4], classes: 3, rows: 8}}
        blocks: {wide: {args: [channels], layers: [{name: fc, type: dense, units: $channels}]}}
        net: [{name: a, type: wide, channels: 3}, softmax_loss]
        train: {steps: 1}
        """,
    )
    assert singax.load_job(job).net.by_name["a/fc"].layer.units == 3
