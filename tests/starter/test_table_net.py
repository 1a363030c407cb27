"""The default net for tables, and the bins that its embedding takes from the training rows."""

import jax
import numpy as np
import pytest
from layers.definitions import piecewise_embed
from small_jobs import cli_json, slow
from starter.tables.guessed import ROWS, noise, rng, save

import singax
from singax.data.kinds.scaling import spread_quantiles
from singax.job import build_net, job_data

N = np.arange(ROWS)
TEXT = [" ".join(rng(n).choice(["red", "big", "old", "wet", "hot"], 4)) for n in N]


def init(columns, *flags):
    cli_json("init", "job", "--data", save(columns), *flags)
    return singax.load_job("job")


def test_distinct_values_get_their_ordinary_quantiles():
    values = rng().lognormal(size=(101, 3))
    expected = np.quantile(values, np.linspace(0, 1, 9), axis=0).T
    np.testing.assert_allclose(spread_quantiles(values, 9), expected)


def test_a_column_of_mostly_zeros_keeps_half_its_quantiles_for_the_rest():
    values = np.concatenate([np.zeros(9900), np.arange(1, 101)])
    (found,), (constant,) = spread_quantiles(values[:, None]), spread_quantiles(np.ones((5, 1)))
    assert (np.array(found) >= 1).mean() > 0.5 and (found[0], found[-1]) == (0, 100)
    assert set(constant) == {1}


def test_the_bins_lie_at_the_quantiles_of_the_training_rows():
    init({"skewed": np.exp(3 * rng().normal(size=ROWS)), "b": rng(2).random(ROWS), "y": N})
    job = singax.load_job("job", ["net.number_embed.bins=32"])
    data = job_data(job)
    net, x = build_net(job, data.schema), data.train.take(np.arange(len(data.train)))["x"]
    layer = net.phases["test"].by_name["number_embed"].layer
    weight = rng().normal(size=(2, 32, 8)).astype(np.float32)
    new = np.concatenate([x[:20], [[-9, 9]]], dtype=np.float32)
    found = net.apply({"number_embed.weight": weight}, {}, {"x": new}, layers=["number_embed"])[0]
    edges = np.quantile(x, np.linspace(0, 1, 33), axis=0).T
    expected = piecewise_embed(layer, {"weight": weight}, new, edges)
    np.testing.assert_allclose(found["number_embed"], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("columns", "flags"),
    [
        ({"a": noise(), "y": N % 3}, ()),
        slow({"a": N % 2, "y": noise()}, ()),
        slow({"a": N % 2, "y": noise(), "z": noise(seed=2)}, ("--label=y", "--label=z")),
        slow({"zip": N % 11, "y": N % 2, "z": N % 3 // 2}, ("--label=y", "--label=z")),
        slow({"a": noise(), "note": TEXT, "y": N % 2}, ()),
    ],
    ids=["classes", "flags", "quantities", "labels", "text"],
)
def test_each_member_has_its_own_loss_and_the_prediction_is_their_mean(columns, flags):
    job = init(columns, *flags)
    data = job_data(job)
    net, batch = build_net(job, data.schema), data.train.take(np.arange(6))
    params = {name: rng().normal(0, 0.2, p.shape).astype("f") for name, p in net.parameters.items()}
    (output,), trained = net.predictions(), net.phases["train"].by_name["loss"].inputs
    forward = jax.jit(lambda: net.apply(params, {}, batch, layers=[output, trained[0]]))()[0]
    each = np.asarray(forward[trained[0]])
    assert each.shape[:2] == (6, 8) and np.ptp(each, axis=1).min() > 0
    np.testing.assert_allclose(forward[output], each.mean(1), atol=1e-5)
    labels = net.apply({}, {}, batch, phase="train", layers=[trained[1]])[0][trained[1]]
    np.testing.assert_array_equal(labels, np.stack([batch["y"]] * 8, axis=1))


@pytest.mark.slow
def test_it_finds_narrow_bands_in_a_skewed_column_despite_a_code_for_missing():
    draw = rng()
    size, code = np.exp(draw.uniform(0, 14, 2000)), draw.normal(size=2000)
    y = (np.log(size) // 2 + (code > 0)) % 2
    table = {"size": size, "signal": np.where(draw.random(2000) < 0.01, 999999, code), "y": y}
    run = singax.fit(table, "y", overrides={"train.epochs": 30}, progress=False)
    assert run.task_metrics()["test"]["accuracy"] > 0.9
