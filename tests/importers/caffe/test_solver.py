"""Solver files. scripts/compare-caffe holds the same rules to real Caffe."""

import random
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from small_jobs import write

import singax
from singax.base.errors import Problems
from singax.graph.variables import Parameter
from singax.importers.caffe.solver import read_solver
from singax.importers.request import ImportRequest
from singax.layers.initializers import Constant

NET = """
layer { name: "data" type: "DummyData" top: "data" top: "label"
  dummy_data_param { shape { dim: [4, 5] } shape { dim: 4 } } }
layer { name: "ip" type: "InnerProduct" bottom: "data" top: "ip" inner_product_param { num_output: 3 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "label" top: "loss" }
"""
START = 'net: "net.prototxt" max_iter: 12 base_lr: 2\n'
FIXED = START + 'lr_policy: "fixed"\n'


def job(text):
    write("net.prototxt", NET)
    return singax.load_job(write("solver.prototxt", text))


def solver(text):
    problems = Problems()
    found = read_solver(ImportRequest(write("solver.prototxt", text)), problems)
    problems.check()
    return found


# Each solver by its definition: (g, rate, t, memory a, memory b) -> (step, a, b). delta is 0.1.
def sgd(g, rate, t, a, b):
    return 0.9 * a + rate * g, 0.9 * a + rate * g, b


def nesterov(g, rate, t, a, b):
    return 1.9 * (0.9 * a + rate * g) - 0.9 * a, 0.9 * a + rate * g, b


def adagrad(g, rate, t, a, b):
    return rate * g / (np.sqrt(a + g**2) + 0.1), a + g**2, b


def rmsprop(g, rate, t, a, b):
    return rate * g / (np.sqrt(a := 0.99 * a + 0.01 * g**2) + 0.1), a, b


def adadelta(g, rate, t, a, b):
    step = g * np.sqrt((b + 0.1) / ((a := 0.9 * a + 0.1 * g**2) + 0.1))
    return rate * step, a, 0.9 * b + 0.1 * step**2


def adam(g, rate, t, a, b):
    a, b = 0.9 * a + 0.1 * g, 0.999 * b + 0.001 * g**2
    return rate * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * a / (np.sqrt(b) + 0.1), a, b


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("momentum: 0.9", sgd),
        ("solver_type: NESTEROV momentum: 0.9", nesterov),
        ('type: "AdaGrad"', adagrad),
        ("solver_type: RMSPROP", rmsprop),
        ('type: "AdaDelta" momentum: 0.9', adadelta),
        ('type: "Adam" momentum: 0.9', adam),
    ],
)
def test_the_summed_gradient_is_clipped_then_averaged_regularised_and_applied(text, rule):
    common = 'delta: 0.1 weight_decay: 0.2 regularization_type: "L1" clip_gradients: 1 iter_size: 2'
    updater, table = job(f"{FIXED} {text} {common}").updater, {"w": Parameter((3,), Constant())}
    w, a, b, params = np.array([1.0, -1, 2]), 0, 0, {"w": jnp.array([1.0, -1, 2])}
    state = updater.chain(0.0, table).init(params)
    for t, total in enumerate(np.random.default_rng(0).normal(size=(3, 3)), 1):
        g = total / max(np.linalg.norm(total), 1) / 2 + 0.2 * np.sign(w)
        step, a, b = rule(g, 0.1 / t, t, a, b)
        w = w - step
        mean = {"w": jnp.asarray(total / 2)}
        updates, state = updater.chain(0.1 / t, table).update(mean, state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(params["w"], w, 1e-5)


t = np.arange(12)


@pytest.mark.parametrize(
    ("text", "factors"),
    [
        ('"fixed" gamma: 0.1', 1),
        ('"step" gamma: 0.5 stepsize: 5', 0.5 ** (t // 5)),
        ('"exp" gamma: 0.9', 0.9**t),
        ('"inv" gamma: 0.1 power: 0.75', (1 + 0.1 * t) ** -0.75),
        ('"multistep" gamma: 0.5 stepvalue: [4, 2, 9]', [1] * 4 + [0.5] + [0.25] * 4 + [0.125] * 3),
        ('"multistep"', 1),
        ('"poly" power: 0.5', (1 - t / 12) ** 0.5),
        ('"sigmoid" gamma: -1 stepsize: 5', 1 / (1 + np.exp(t - 5))),
    ],
)
def test_a_rate_policy_matches_its_formula(text, factors):
    updater = job(f"{START} lr_policy: {text}").updater
    rates = [updater.schedule(updater.lr, step, 12) / 2 for step in range(12)]
    np.testing.assert_allclose(rates, factors, 1e-5)


def test_the_intervals_become_ours_and_the_hints_are_reported(caplog):
    caplog.set_level("INFO", "singax")
    more = (
        "test_iter: 7 test_interval: 5 display: 2 snapshot: 3 iter_size: 2 random_seed: 4294967297"
    )
    hints = 'solver_mode: GPU\nsnapshot_prefix: "a"\naverage_loss: 5\nmomentum2: 0.9\npower: 2'
    train = job(f"{FIXED}{more}\n{hints}").train
    assert (train.steps, train.batch_size, train.accumulate, train.seed) == (12, 8, 2, 1)
    assert (train.test_every, train.test_first, train.eval_batches) == (5, 0, 7)
    assert (train.display_every, train.checkpoint_every, train.keep_checkpoints) == (2, 3, 5)
    for line, hint in enumerate(hints.splitlines(), 4):
        assert f"solver.prototxt:{line}: {hint.partition(':')[0]}: " in caplog.text
    assert job(f"{FIXED}{more} test_initialization: false").train.test_first is None


def test_the_test_nets_are_counted_in_caffes_order():
    write("net.prototxt", 'name: "both"')
    write("other.prototxt", 'name: "file"')
    found = solver(
        f'{FIXED} test_net: "other.prototxt" test_net_param {{ name: "inline" }} test_interval: 1\n'
        'test_iter: [1, 2, 3] test_state { } test_state { level: 2 } test_state { stage: "a" }\n'
        'train_state { stage: "b" } weights: "a.caffemodel, b.caffemodel" weights: "c.caffemodel"'
    )
    assert [(k.net.name, k.batches, k.state.level, k.state.stages) for k in found.tests] == [
        ("inline", 1, None, ()),
        ("file", 2, 2, ()),
        ("both", 3, None, ("a",)),
    ]
    assert found.tests[2].net is found.net.net and found.net.state.stages == ("b",)
    assert found.weights == tuple(Path(f"{name}.caffemodel").absolute() for name in "abc")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('type: "Adma"', 'did you mean "Adam"'),
        ('type: "Adam" solver_type: ADAM', "not both"),
        ('type: "RMSProp" momentum: 0.9', "takes no momentum"),
        ("momentum: 1.5", "momentum"),
        ('regularization_type: "L3"', '"L1" or "L2"'),
        ("test_iter: 3", "needs a test_interval"),
        ('test_net: "net.prototxt"', "1 test nets and 0 of test_iter"),
        ("test_iter: [1, 2] test_interval: 1 test_state { }", "2 test nets and 1 of test_state"),
        ('test_net: "gone.prototxt" test_iter: 1 test_interval: 1', "gone.prototxt does not exist"),
        ('train_net: "net.prototxt"', "has net and train_net"),
        ("train_state { stages: 1 }", 'did you mean "stage"'),
        ("warmup_iter: 5", 'unknown field "warmup_iter"'),
        ("iter_size: 0", "accumulate"),
    ],
)
def test_a_mistake_is_named_at_its_line(text, expected):
    with pytest.raises(singax.InputError) as caught:
        job(FIXED + text)
    assert any(expected in str(p) and p.position.line == 3 for p in caught.value.problems)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "is missing"),
        ('lr_policy: "plateau"', "unknown"),
        ('lr_policy: "step"', "needs stepsize"),
    ],
)
def test_a_policy_that_is_unknown_or_incomplete_is_refused(text, expected):
    with pytest.raises(singax.InputError, match=expected):
        job(START + text)


@pytest.mark.slow
def test_any_mix_of_fields_gives_a_job_or_a_refusal():
    fields = "momentum gamma power stepsize stepvalue iter_size snapshot display test_iter delta"
    fields += " test_interval clip_gradients weight_decay random_seed solver_type rms_decay"
    chance, outcomes = random.Random(0), set()
    for _ in range(60):
        policy = chance.choice(["fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid"])
        values = ["0", "1", "-1", "2", "0.5", "2147483647"]
        text = " ".join(f"{k}: {chance.choice(values)}" for k in chance.sample(fields.split(), 3))
        try:
            outcomes.add(type(job(f'{START} lr_policy: "{policy}" {text}')))
        except singax.InputError:
            outcomes.add(singax.InputError)
    assert outcomes == {singax.Job, singax.InputError}


def test_test_nets_that_are_written_out_alike_all_run():
    other = NET.replace("num_output: 3", "num_output: 3 weight_filler { value: 1 }")
    nets = "".join(f"test_net_param {{ {net} }} test_iter: 1\n" for net in (NET, NET, other))
    assert list(job(FIXED + nets + "test_interval: 2").data.test) == ["test0", "test1"]


def test_a_test_iter_of_zero_turns_the_tests_off():
    assert job(FIXED + "test_iter: 0 test_interval: 2").train.test_every is None


def test_a_solver_for_a_program_to_drive_needs_no_max_iter(caplog):
    caplog.set_level("INFO", "singax")
    assert job(FIXED.replace("max_iter: 12", "snapshot: 5")).train.steps == 1
    assert "no max_iter" in caplog.text
