from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import numpy as np
import pytest
from small_jobs import assert_close, refusal

import singax
from singax.compiler import Net
from singax.inference.converted import save_model
from singax.kernels import Kernels
from singax.prepare.batch_sizes import size_chooser
from singax.training import evaluation

CONVS = [
    {"type": "conv", "filters": 17, "kernel": 3, "padding": 1},
    "batch_norm",
    "relu",
    {"type": "conv", "filters": 9, "kernel": 3, "stride": 2},
    "flatten",
]
RANDOM = np.random.default_rng(0)


def job_of(layers, limit, **source):
    return {
        "data": {"train": {"type": "random", "shape": [7, 5, 3], "classes": 3, **source}},
        "net": [*layers, {"name": "logits", "type": "dense", "units": 3}, "softmax_loss"],
        "updater": {"type": "sgd", "lr": 0.1},
        "train": {"steps": 1, "batch_size": limit},
    }


def loaded(folder, layers, limit=20, **source):
    """An untrained model with random weights and statistics, and a classifier on ``layers``."""
    net = singax.compile(job := job_of(layers, limit, **source))
    weights = {k: RANDOM.normal(0, 0.3, v.shape) for k, v in net.parameters.items()}
    weights |= {k: RANDOM.uniform(0.5, 2, v.shape) for k, v in net.state.items()}
    save_model(folder, job, {k: v.astype(np.float32) for k, v in weights.items()})
    return singax.load(folder)


@pytest.fixture(scope="module")
def convs(tmp_path_factory):
    return loaded(tmp_path_factory.mktemp("convs"), CONVS)


def images(rows):
    return RANDOM.normal(size=(rows, 7, 5, 3)).astype(np.float32)


def plain(run, x):
    """The outputs of the declared layers on one batch, with no pass, kernel or hoisting."""
    net = Net(run.net.graph, run.net.fields, Kernels("reference"))
    return jax.jit(net.apply)(run.params, run.state, {"x": x})[0]


@contextmanager
def compilations():
    seen = []

    def listen(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_any_number_of_rows_gives_the_plain_results_from_a_few_programs(convs):
    x = images(45)
    expected = np.asarray(plain(convs, x)["logits"])
    with compilations() as first:
        for rows in (1, 4, 16, 20):
            convs.predict(x[:rows])
    with compilations() as later:
        for rows in range(1, 46):
            for given in (x[:rows], {"x": x[:rows].tolist()}):  # a list takes the general reader
                found = convs.predict(given)
                assert_close(found, {"logits": expected[:rows]}, 1e-4)
                assert found["logits"].flags.writeable
    assert first and not later


def test_large_inputs_may_lie_anywhere_in_memory(tmp_path):
    run = loaded(tmp_path / "model", ["flatten"], limit=4, shape=[5000], rows=4)
    weight, bias = np.asarray(run.params["logits.weight"]), np.asarray(run.params["logits.bias"])
    x = RANDOM.normal(size=(7, 5001)).astype(np.float32)
    for given in (x[:4, 1:], x[:, 1:], x.ravel()[1:20001].reshape(4, -1)):
        assert_close(run.predict(given), {"logits": given @ weight + bias}, 1e-3)


def test_a_cpu_cuts_batches_whose_arrays_would_be_huge():
    layers = [{"type": "conv", "filters": 64, "kernel": 1}]
    net = singax.compile(job_of([*layers, "global_avg_pool"], 64), {"x": (128, 128, 3), "y": ()})
    on_cpu, on_gpu = size_chooser(net, 64, "cpu"), size_chooser(net, 64, "gpu")
    assert [on_cpu(rows) for rows in (1, 4, 64, 1000)] == [1, 4, 4, 4]
    assert [on_gpu(rows) for rows in (1, 5, 64, 1000)] == [1, 16, 64, 64]


def test_a_table_of_another_length_compiles_nothing(convs):
    convs.predict_table(images(5))
    with compilations() as seen:
        table = convs.predict_table(images(7))
    assert not seen and len(table["class"]) == 7


def test_a_call_neither_folds_nor_packs_weights(convs):
    convs.predict(images(1))
    for program, _ in convs.saved_model.evaluator._run._precomputed.ready.values():
        parts = program.parts
        traced = program.run.plain.trace(*(parts.types[n] for n in (*parts.stored, *parts.inputs)))
        assert "rsqrt" not in str(traced.jaxpr) and "singax_pack" not in str(traced.jaxpr)


def test_a_large_transformer_keeps_no_packed_copy(tmp_path, monkeypatch, instruction_sets):
    layers, x = [{"type": "reshape", "shape": [7, 15]}, "attention", "flatten"], images(4)
    packing = loaded(tmp_path / "model", layers)
    monkeypatch.setattr(evaluation, "_MAX_PACKED_PARAMETERS", 100)
    lean = singax.load(tmp_path / "model")
    assert_close(lean.predict(x), packing.predict(x))
    for run in (packing, lean):
        values = run.saved_model.evaluator._run._precomputed.values.values()
        assert any(value.ndim == 3 for value in values) == (run is packing)


def test_threads_can_share_a_model(convs):
    x = images(4)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda i: convs.predict(x[i % 4][None])["logits"], range(40)))
    np.testing.assert_allclose(
        np.concatenate(found), [*convs.predict(x)["logits"]] * 10, 1e-4, 1e-4
    )


def test_a_parameter_that_is_set_in_the_dictionary_is_predicted_with(tmp_path):
    run, x = loaded(tmp_path / "model", ["flatten"]), images(1)
    before = run.predict(x)["logits"]
    run.params["logits.bias"] += 1
    assert_close(run.predict(x), {"logits": before + 1})


def test_batch_statistics_see_all_rows_of_a_batch_and_no_padding(tmp_path):
    layers = ["flatten", {"type": "batch_norm", "batch_statistics": True}]
    run, x = loaded(tmp_path / "model", layers), images(5)
    assert_close(run.predict(x), plain(run, x), 1e-4)


def test_a_whole_batch_layer_sees_no_padding(tmp_path):
    layers = ["flatten", {"type": "softmax", "axis": 1, "whole_batch": True}]
    run, x = loaded(tmp_path / "model", layers), images(5)
    assert_close(run.predict(x), plain(run, x))


def test_mistakes_in_plain_arrays_are_explained(convs, tmp_path):
    x = images(3)
    x[2, 1] = np.nan
    assert "row 2: x holds nan" in refusal(convs.predict, x)
    assert "[7, 4, 3], but [7, 5, 3]" in refusal(convs.predict, {"x": x[:, :, :4]})
    assert "no rows" in refusal(convs.predict, x[:0])
    layers = [{"type": "embed", "vocab": 9, "units": 2}]
    tokens = loaded(tmp_path / "model", layers, shape=[2], vocab=9)
    for bad in (-1, 9):
        assert f"x is {bad}" in refusal(tokens.predict, np.array([[1, bad]]))
