import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exported import Exported, assert_agrees
from small_jobs import ROOT, blobs, cli, cli_json, refusal, train, write, write_job

import singax
from singax.exporters import stablehlo
from singax.exporters.onnx import writer
from singax.inference.converted import save_model
from singax.layers import Activation

RNG = np.random.default_rng(0)
TABLE = """\
year,colour,doors,weight,price,kind
2001.25,red,2,1200,9000,car
2001.5,blue,4,,15000,van
2001.75,red,4,1500,11000,car
2001.5,green,5,1900,21000,van
"""


def model_of(job, folder="model"):
    """A run with random weights, since zero biases and unit variances hide mistakes."""
    net = singax.compile(job := singax.load_job(job))
    weights = {k: RNG.uniform(0.5, 1.5, s.shape) for k, s in net.state.items() if not s.carry}
    for name, parameter in net.parameters.items():
        fan = np.prod(parameter.shape[:-1]) if parameter.shape[1:] else 10
        weights[name] = RNG.normal(name.endswith("scale"), fan**-0.5, parameter.shape)
    save_model(Path(folder), job, {name: np.float32(array) for name, array in weights.items()})
    return singax.load(folder)


def small(*net, x=(4,), **sections):
    data = {"train": {"type": "random", "shape": x, "rows": 8}, **sections.pop("data", {})}
    return model_of(
        {"data": data, "net": list(net), "train": {"steps": 1, "batch_size": 4}, **sections}
    )


def exported(run, layers=None):
    return Exported(*run.export("model.onnx", layers))


def assert_predicts(model, run, batch, given=None, layers=None):
    expected = run.predict(batch if given is None else given, layers)
    for rows in (1, len(next(iter(batch.values())))):
        actual = model({name: x[:rows] for name, x in batch.items()})
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_agrees(actual[name], expected[name][:rows])


def images(*shape, fields=("x",)):
    batch = {name: RNG.uniform(size=(5, *shape)).astype(np.float32) for name in fields}
    np.savez("train.npz", **batch, y=np.arange(5) % 2)
    return {"type": "npz", "path": "train.npz"}, batch


def text():
    write("train.txt", "the quick brown fox jumps over the lazy dog. " * 4)
    source = {"type": "text", "path": "train.txt", "length": 12, "vocab": 96}
    return source, {"x": RNG.integers(27, size=(5, 12), dtype=np.int32)}


FAMILIES = {
    # The data, operators that the graph must have, and the most transposes that it may have.
    "lenet": (lambda: images(16, 16, 1), {"Conv": 2, "MaxPool": 2, "Gemm": 2, "Add": 0}, 0),
    "cifar_quick": (lambda: images(16, 16, 3), {"Conv": 3, "AveragePool": 2, "Div": 0}, 1),
    "fashion_resnet": (lambda: images(8, 8, 1), {"Conv": 7, "GlobalAveragePool": 1, "Mul": 0}, 0),
    "autoencoder": (lambda: images(28, 28, 1), {"Gemm": 4, "Relu": 2, "Sigmoid": 1}, 0),
    "rbm1": (lambda: images(4, 5, 1), {"Gemm": 2, "Sigmoid": 2}, 0),
    "siamese": (lambda: images(16, 16, 1, fields=("x", "x2")), {"Conv": 4}, 0),
    "char_lstm": (text, {"Gather": 1, "Scan": 1}, 2),
    "transformer": (text, {"Softmax": 2, "LayerNormalization": 5, "Erf": 2, "Neg": 0}, 8),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_of_examples_exports_to_a_lean_graph(name):
    data, operators, transposes = FAMILIES[name]
    source, batch = data()
    changes = {"data.train": source, "data.test": None, "train.batch_size": 5}
    run = model_of(singax.load_job(ROOT / "configs" / f"{name}.yaml", changes))
    layers = ["left", "right", "nearness"] if name == "siamese" else None
    model = exported(run, layers)
    assert_predicts(model, run, batch, layers=layers)
    assert {op: model.ops[op] for op in operators} == operators
    assert model.ops["Transpose"] <= transposes
    assert model.session.get_inputs()[0].shape == ["batch", *batch["x"].shape[1:]]


def test_a_channel_first_net_needs_no_transpose():
    first = {"channels": "first"}
    run = small(
        {"type": "conv", "filters": 6, "kernel": 3, **first},
        {"type": "batch_norm", **first},
        {"type": "prelu", **first},
        {"type": "lrn", "size": 3, "alpha": 0.5, **first},
        {"type": "conv_transpose", "filters": 4, "kernel": 2, "stride": 2, "groups": 2, **first},
        {"type": "scale", "axis": 1, "bias": True},
        {"type": "avg_pool", "kernel": 2, **first},
        "flatten",
        {"type": "dense", "units": 5},
        "softmax",
        x=(3, 7, 8),
    )
    model = exported(run)
    assert_predicts(model, run, images(3, 7, 8)[1])
    assert list(model.ops) == [
        "Conv", "PRelu", "LRN", "ConvTranspose", "AveragePool", "Reshape", "Gemm", "Softmax",
    ]  # fmt: skip


@pytest.mark.optimized
def test_the_transforms_of_evaluation_are_inside():
    transforms = [
        {"type": "resize", "size": [10, 9]},
        {"type": "random_crop", "size": 8, "padding": 1},
        "mirror",
        {"type": "mean", "image": True},
        "normalise",
    ]
    run = small(
        {"type": "conv", "filters": 2, "kernel": 3}, x=(7, 12, 3), data={"transforms": transforms}
    )
    assert_predicts(exported(run), run, images(7, 12, 3)[1])


def table_run(label, last, **options):
    source = {
        "type": "csv",
        "path": str(write("cars.csv", TABLE)),
        "label": label,
        "missing": "mean",
    }
    net = [{"name": "out", "type": "dense", "units": 1 if last == "mse_loss" else 2}, last]
    return small(*net, data={"train": source | {"categorical": ["doors"], **options}})


def test_a_table_goes_in_and_comes_out_in_its_own_units():
    run = table_run("price", "mse_loss", standardise=["x", "y"], drop=["kind"], unseen="zeros")
    model = exported(run)
    assert json.loads(model.metadata["inputs"])["x"] == {
        "kind": "table",
        "columns": ["year", "colour", "doors", "weight"],
        "categories": {
            "colour": {"blue": 0, "green": 1, "red": 2},
            "doors": {"2": 2, "4": 4, "5": 5},
        },
    }
    assert json.loads(model.metadata["outputs"]) == {
        "out": {"kind": "values", "columns": ["price"]}
    }
    rows = write(
        "new.csv", "year,colour,doors,weight\n2001.375,red,5,1000\n2001.5,pink,3,\n2002,,2,1\n"
    )
    x = np.float32([[2001.375, 2, 5, 1000], [2001.5, -1, 3, np.nan], [2002, np.nan, 2, 1]])
    assert_predicts(model, run, {"x": x}, rows)


def test_a_category_that_predict_refuses_gives_nan_and_the_classes_are_named():
    model = exported(table_run("kind", "softmax_loss"))
    scores = model({"x": np.float32([[2001, 0, 4, 1, 1], [2001, 0, 3, 1, 1]])})["out"]
    assert np.isnan(scores).tolist() == [[False, False], [True, True]]
    assert json.loads(model.metadata["outputs"])["out"] == {
        "kind": "scores",
        "classes": ["car", "van"],
    }


def test_the_command_exports_the_chosen_layers_of_a_run_in_float32():
    train(write_job(), overrides={"train.precision": "bf16", "train.steps": 2})
    layers = ["--layer", "fc1", "--layer", "dropout", "--layer", "tanh"]
    result = cli_json("export", "run", "--output", "out/m.ONNX", *layers)
    assert result["files"] == ["out/m.ONNX"] and "predict in bf16" in result["warnings"][-1]
    model, run, x = Exported("out/m.ONNX"), singax.load("run"), blobs(3)["x"]
    hidden = x @ run.params["fc1.weight"] + run.params["fc1.bias"]
    for actual, expected in zip(
        model({"x": x}).values(), [hidden, *[np.tanh(hidden)] * 2], strict=True
    ):
        assert_agrees(actual, expected)
    assert (model.metadata["singax_format"], model.metadata["step"]) == ("1", "2")
    for file, layer, cause in [
        ("m.onnx", "loss", "is a loss or metric"),
        ("m.stablehlo", "fc2", 'did you mean "fc1"'),
        ("m.safetensors", "fc1", "layers cannot be chosen"),
    ]:
        result = cli("export", "run", "--output", file, "--layer", layer)
        assert result.exit_code == 2 and cause in result.stderr and not Path(file).exists()
    assert "Caffe" in refusal(run.export, "m.caffemodel")


def register(name, function):
    singax.register_layer(name)(type(name, (Activation,), {"function": staticmethod(function)}))


def test_a_layer_that_needs_the_batch_size_is_exported_row_by_row_unless_rows_meet():
    register("folded", lambda x: x.reshape(len(x), 2, -1).max(1))
    register("centred", lambda x: x - x.sum(0) / len(x))
    run = small("folded", "centred")
    assert_predicts(exported(run, ["folded"]), run, blobs(5), layers=["folded"])
    assert 'layer "centred" (centred): it needs to know the batch size' in refusal(exported, run)


def test_a_net_whose_rows_meet_keeps_its_batch_size():
    run = small({"type": "softmax", "axis": 1, "whole_batch": True})
    x = blobs(4)["x"]
    model = exported(run)
    assert model.session.get_inputs()[0].shape == [4, 4]
    assert_agrees(model({"x": x})["softmax"], np.exp(x) / np.exp(x).sum(0))


def test_all_layers_that_cannot_be_exported_are_named_with_their_lines():
    register("spectrum", lambda x: jnp.abs(jnp.fft.fft(x)))
    register(
        "outside", lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    )
    run = small("spectrum", "relu", "outside")
    lines = Path("model/job.yaml").read_text().splitlines()
    at = {
        name: next(i for i, line in enumerate(lines, 1) if name in line)
        for name in ("spectrum", "outside")
    }
    write("model.onnx", "an earlier export")
    message = refusal(run.export, "model.onnx")
    assert all(f'job.yaml:{line}: layer "{name}"' in message for name, line in at.items())
    assert "pure_callback" in message and '"relu"' not in message
    assert Path("model.onnx").read_text() == "an earlier export"
    message = refusal(run.export, "model.stablehlo")
    assert f'job.yaml:{at["outside"]}: layer "outside"' in message and '"spectrum"' not in message


def test_weights_past_the_limit_go_beside_an_onnx_file_and_are_refused_in_stablehlo(monkeypatch):
    monkeypatch.setattr(writer, "MAX_BYTES", 4000)
    monkeypatch.setattr(stablehlo, "MAX_BYTES", 4000)
    run = small({"type": "dense", "units": 300}, "tanh", {"type": "dense", "units": 7})
    file, data = run.export("out/model.onnx")
    assert data == Path("out/model.onnx.data") and file.stat().st_size < 2000
    assert_predicts(Exported(file), run, blobs(3))
    assert "holds less than 2" in refusal(run.export, "model.stablehlo")


def test_stablehlo_is_read_back_by_jax_alone_for_any_batch_and_platform():
    run = small(
        {"type": "conv", "filters": 8, "kernel": 3},
        {"type": "max_pool", "kernel": 2},
        {"type": "reshape", "shape": [3, -1]},
        {"name": "out", "type": "lstm", "units": 8},
        x=(8, 8, 3),
        data={"transforms": ["normalise"]},
    )
    file, notes = run.export("model.stablehlo")
    model = jax.export.deserialize(bytearray(file.read_bytes()))
    assert model.platforms == ("cpu", "cuda", "tpu")
    assert "singax" not in "".join(
        line for line in model.mlir_module().splitlines() if "custom_call" in line
    )
    assert_predicts(model.call, run, images(8, 8, 3)[1])
    assert json.loads(notes.read_text())["inputs"] == {"x": {"kind": "numbers"}}


@pytest.mark.slow
def test_the_guide_runs():
    Path("configs").symlink_to(ROOT / "configs")
    page, names = (ROOT / "docs/export.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    for line in re.findall(r"^singax (export .*)", page, re.MULTILINE):
        assert cli(*line.split()).exit_code == 0
    assert list(Exported("features.onnx")({"x": names["images"]})) == ["fc1", "logits"]
