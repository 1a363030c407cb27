"""Training SINGA jobs, from its checkpoints and from one another's runs."""

import random
from pathlib import Path

import numpy as np
import pytest
from singa_files import (
    classifier,
    dense,
    layer,
    softmax,
    store,
    trained,
    weights,
    write_bytes,
    write_checkpoint,
    write_conf,
    write_records,
)
from small_jobs import refusal

import singax
from singax.importers.singa.checkpoints import as_singa, singa_weights
from singax.job.sections.origin import Origin

X, Y = np.random.default_rng(0).uniform(size=(6, 4)), np.arange(6) % 3
W, B = np.random.default_rng(1).normal(size=(3, 4)), np.array([1.0, 0, -1])
ORIGIN = Origin(format="singa", params={"ip.weight": ["ip_w"], "ip.bias": ["ip_b"]})
SHAPES = {"ip.weight": (4, 3), "ip.bias": (3,)}


def test_training_from_checkpoints_follows_singa_step_by_step():
    write_records("train.bin", X, Y)
    write_checkpoint("first", {"ip_w": 0 * W, "ip_b": B, "other": B})
    write_checkpoint("second", {"ip_w": W})
    rate = "learning_rate { type: kStep base_lr: 0.5 step_conf { gamma: 0.5 change_freq: 2 } }"
    top, updater = 'checkpoint_path: ["first", "second"]', f"momentum: 0.9 weight_decay: 0.1 {rate}"
    trained(write_conf(store([4]), *classifier(), top=top, updater=updater, steps=5))
    both, velocity = np.column_stack([W, B]), 0
    for step in range(5):
        rows = (4 * step + np.arange(4)) % 6
        x = np.column_stack([X[rows], np.ones(4)])
        gradient = (softmax(x @ both.T) - np.eye(3)[Y[rows]]).T @ x / 4 + 0.1 * both
        velocity = 0.9 * velocity - 0.5 * 0.5 ** (step // 2) * gradient
        both = both + velocity
    found = weights()
    np.testing.assert_allclose(np.vstack([found["ip.weight"], found["ip.bias"]]).T, both, atol=1e-5)


def machine(source, number):
    conf = "rbm_conf { hdim: 3 }"
    tied = f'param {{ share_from: "w{number}" }}'
    return [
        layer("vis", "kRBMVis", f"{source} hid", conf, f"w{number} v{number}"),
        layer("hid", "kRBMHid", "vis", conf).replace(
            "rbm_conf", f'{tied} param {{ name: "h{number}" }} rbm_conf'
        ),
    ]


@pytest.mark.slow
def test_a_stack_of_machines_finds_the_run_in_a_workspace_by_param_names():
    write_records("train.bin", X, Y)
    trained(write_conf(store([4]), *machine("data", 1), alg="kCD", steps=2), "rbm1")
    below = [store([4]), dense("ip", "data", 3, params="w1 h1"), layer("act", "kSigmoid", "ip")]
    top = 'checkpoint_path: "rbm1/checkpoint/step2-worker0"'
    trained(write_conf(*below, *machine("act", 2), alg="kCD", steps=2, top=top), "rbm2")
    first, second = weights("rbm1"), weights("rbm2")
    np.testing.assert_equal(second["ip.weight"], first["hid.weight"])
    np.testing.assert_equal(second["ip.bias"], first["hid.bias"])
    assert first["hid.bias"].any() and second["hid.bias"].any()


def test_weights_go_to_singas_layout_and_back():
    parts = {"conv.weight": ["w"], "gru.weight": ["r", "z", "c"], "table.weight": ["t"]}
    origin = Origin(format="singa", params=parts, transposed=["table"])
    shapes = {"conv.weight": (2, 3, 4, 5), "gru.weight": (2, 9), "table.weight": (3, 3)}
    ours = {k: np.random.default_rng(0).normal(size=v).astype("f") for k, v in shapes.items()}
    path = write_checkpoint("saved", as_singa(ours, origin))
    np.testing.assert_equal(singa_weights(path, shapes, origin), (ours, []))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda good: good[:-3], "cut off"),
        (lambda good: b"", "empty"),
        (lambda good: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (
            lambda good: write_checkpoint("a", {"ip_w": W.T}).read_bytes(),
            "is [4, 3] here, and [3, 4]",
        ),
        (lambda good: write_checkpoint("a", {"ip_w": W * np.nan}).read_bytes(), "not finite"),
    ],
)
def test_a_wrong_checkpoint_is_refused(change, expected):
    path = write_bytes("saved", change(write_checkpoint("saved", {"ip_w": W}).read_bytes()))
    assert expected in refusal(singa_weights, path, SHAPES, ORIGIN)


def test_weights_take_the_place_of_a_checkpoint_that_is_gone():
    write_records("train.bin", X, Y)
    updater = "learning_rate { base_lr: 0 }"
    path = write_conf(store([4]), *classifier(), top='checkpoint_path: "gone"', updater=updater)
    trained(path, weights=write_checkpoint("step9-worker0", {"ip_w": W, "ip_b": B}))
    found = singax.load("run").predict({"data": X}, layers=["ip"])["ip"]
    np.testing.assert_allclose(found, X @ W.T + B, atol=1e-5)


@pytest.mark.slow
def test_any_damage_to_a_checkpoint_gives_weights_or_a_refusal():
    good = write_checkpoint("saved", {"ip_w": W, "ip_b": B}).read_bytes()
    chance, outcomes = random.Random(0), set()
    for _ in range(300):
        damaged = bytearray(good)
        damaged[chance.randrange(len(good))] = chance.randrange(256)
        Path("saved").write_bytes(damaged[: chance.choice([None, chance.randrange(len(good))])])
        try:
            outcomes.add(bool(singa_weights(Path("saved"), SHAPES, ORIGIN)))
        except singax.InputError:
            outcomes.add(False)
    assert outcomes == {True, False}
