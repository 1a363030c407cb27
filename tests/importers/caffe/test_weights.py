import random
from pathlib import Path

import numpy as np
import pytest
from importers.caffe.caffe_nets import Imported, caffemodel, close, dense, layer, normal, prototxt
from small_jobs import refusal, write

import singax
from singax.base.errors import InputError
from singax.exporters.caffemodel import caffemodel_bytes
from singax.importers.caffe.schema import SCHEMA
from singax.importers.caffe.weights import read_caffemodel

SIZES = "convolution_param { num_output: 4 group: 2 kernel_h: 2 kernel_w: 3 }"
TEXT = (
    layer("Deconvolution", "up", "data", more=SIZES)
    + layer("Convolution", "down", "up", more=SIZES)
    + layer("BatchNorm", "bn", "down", "down")
    + layer("PReLU", "prelu", "down", "down", "prelu_param { channel_shared: true }")
    + dense("ip", "down", 3, 'param { name: "w" }')
    + dense("tied", "ip", 24, 'param { name: "w" }', "transpose: true bias_term: false")
)
BLOBS = {
    "up": [normal(2, 2, 2, 3), normal(4)],
    "down": [normal(4, 2, 2, 3), normal(4)],
    "bn": [normal(4), abs(normal(4)), np.float32([8])],
    "prelu": [np.float32(0.5)],
    "ip": [normal(3, 24), normal(3)],
    "tied": [normal(3, 24)],
}


@pytest.fixture
def imported():
    return Imported(TEXT, BLOBS, data=normal(2, 2, 2, 3))


def read(path, imported, **options):
    return read_caffemodel(Path(path), imported.net, imported.job.origin, **options)


def stored(content):
    layers = SCHEMA.message_class("NetParameter").FromString(content).layer
    return {one.name: [np.reshape(b.data, b.shape.dim) for b in one.blobs] for one in layers}


def test_both_generations_give_the_same_arrays_in_our_layout(imported):
    old = read(caffemodel(BLOBS | {"prelu": [[0.5]], "gone": [[1]]}, old=True), imported)
    np.testing.assert_equal(old.arrays, imported.params | imported.state)
    close(old.arrays["down.weight"], BLOBS["down"][0].transpose(2, 3, 1, 0))
    close(old.arrays["ip.weight"], BLOBS["ip"][0].T)
    assert old.unused == ["gone"]


def test_double_precision_is_read(imported):
    model = SCHEMA.message_class("NetParameter")()
    model.layer.add(name="prelu").blobs.add(double_data=[0.125])
    write("double", "").write_bytes(model.SerializeToString())
    np.testing.assert_equal(read("double", imported).arrays, {"prelu.slope": [0.125]})


def test_what_is_written_is_what_was_read(imported):
    found = stored(
        caffemodel_bytes(imported.net, imported.job.origin, imported.params | imported.state)
    )
    assert list(found) == list(BLOBS)
    for name, blobs in BLOBS.items():
        for ours, theirs in zip(found[name], blobs, strict=True):
            close(ours, theirs)


def test_a_run_exports_its_trained_weights_after_the_prototxt_is_gone():
    np.savez("rows.npz", data=normal(4, 2, 2, 3), label=np.arange(4) % 3)
    fragment = write("data.yaml", "data: {train: {type: npz, path: rows.npz}}")
    net = prototxt(
        TEXT + layer("SoftmaxWithLoss", "loss", "ip label"), data=(2, 2, 2, 3), label=(2,)
    )
    job = singax.load_job(net, ["train.epochs=1"], data=fragment, weights=caffemodel(BLOBS))
    singax.train(job, "run", progress=False)
    net.unlink()
    run = singax.load("run")
    run.export("out.caffemodel")
    blobs = stored(Path("out.caffemodel").read_bytes())
    assert not np.allclose(blobs["ip"][0], BLOBS["ip"][0])
    again = Imported(TEXT, blobs, data=normal(3, 2, 2, 3))
    close(run.predict(again.inputs, ["down"])["down"], again.outputs("prelu"))


def test_only_a_net_from_caffe_is_written(imported):
    assert "came from Caffe" in refusal(caffemodel_bytes, imported.net, None, {})


def test_all_wrong_shapes_are_named_unless_their_layers_start_fresh(imported):
    path = caffemodel(BLOBS | {"ip": [normal(24, 3), normal(3)], "up": BLOBS["up"][:1]})
    message = refusal(read, path, imported)
    assert 'layer "ip": its weight is [24, 3] in the file, and [3, 24] in the net' in message
    assert 'layer "up": the file has 1 blob(s) for it, and the net 2' in message
    arrays = read(path, imported, fresh=lambda name: name.startswith(("ip.", "up."))).arrays
    assert {name.partition(".")[0] for name in arrays} == {"down", "bn", "prelu"}


def model_with(**blob):
    return SCHEMA.message_class("NetParameter")(layer=[{"name": "prelu", "blobs": [blob]}])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "LFS"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"\n\x03net", "no weights"),
        (model_with(data=[1]).SerializeToString()[:-1], "cut off"),
        (model_with(data=[1], shape={"dim": [2**40, 2**40]}).SerializeToString(), "in the file"),
        (model_with(data=[1, 2]).SerializeToString(), "holds 2 values"),
        (model_with(data=[np.nan]).SerializeToString(), "not finite"),
        (model_with(data=[1]).SerializeToString().replace(b"prelu", b"other"), "namesake"),
    ],
)
def test_a_file_that_is_no_model_is_refused(imported, content, cause):
    write("bad.caffemodel", "").write_bytes(content)
    message = refusal(read, "bad.caffemodel", imported)
    assert message.startswith("bad.caffemodel: ") and cause in message


@pytest.mark.slow
def test_a_damaged_file_is_read_or_refused_but_never_crashes(imported):
    rng, path, refused = random.Random(0), caffemodel(BLOBS), 0
    whole = path.read_bytes()
    for _ in range(500):
        damaged = bytearray(whole[: rng.choice([None, rng.randrange(1, len(whole))])])
        for _ in range(rng.randrange(4)):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            assert all(np.isfinite(array).all() for array in read(path, imported).arrays.values())
        except InputError:
            refused += 1
    assert 200 < refused < 500


def test_a_file_that_stops_between_two_layers_gets_a_warning(caplog):
    blobs = {name: [normal(2, 2), normal(2)] for name in "ab"}
    imported = Imported(dense("a", "x", 2) + dense("b", "a", 2), blobs, x=normal(2, 2))
    assert not caplog.text
    read_caffemodel(caffemodel({"a": blobs["a"]}), imported.net, imported.job.origin)
    assert 'ends before the layer "b"' in caplog.text
