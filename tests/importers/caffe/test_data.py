"""Caffe's data layers. scripts/compare-caffe holds the same layers to Caffe itself."""

import itertools

import h5py
import numpy as np
import pytest
from caffe_files import IMAGES, LABELS, NET, write_lmdb, write_mean, write_project
from data.shorthand import image, write
from small_jobs import refusal

import singax
from singax.data import augment, open_data, train_batches


def job_of(*layers, **options):
    text = "".join(f'layer {{ name: "l{i}" {layer} }}\n' for i, layer in enumerate(layers))
    text += 'layer { name: "out" type: "TanH" bottom: "data" top: "out" }'
    return singax.load_job(write("net.prototxt", text), **options)


def first_rows(job, batches):
    data, train = open_data(job.data, seed=0), job.train
    order = {"batch_size": train.batch_size, "shuffle": train.shuffles, "seed": 0}
    drawn = train_batches(data.train, list(data.schema.raw), wrap_around=train.wrap_around, **order)
    found = [
        augment(job.data, data.schema, b, training=False) for b in itertools.islice(drawn, batches)
    ]
    return {name: np.concatenate([batch[name] for batch in found]) for name in found[0]}


def test_rows_come_in_order_and_wrap_round():
    rows = first_rows(singax.load_job(write_project()), 4)
    order = np.arange(16) % 11
    np.testing.assert_allclose(rows["data"], (IMAGES[order] - 90.0) * 0.01, atol=1e-6)
    np.testing.assert_array_equal(rows["label"], LABELS[order])


def test_listed_images_are_bgr_and_resized_without_smoothing():
    stripes = np.zeros((2, 6, 3), np.uint8)
    stripes[:, 1::3, 0] = 200  # shrinking by three samples just these columns
    write("pictures/a b.png", image(stripes))
    write("lists/all.txt", "a b.png 2\n")
    options = 'source: "lists/all.txt" root_folder: "pictures/" new_height: 1 new_width: 2'
    job = job_of(f'type: "ImageData" top: "data" top: "n" image_data_param {{ {options} }}')
    rows = first_rows(job, 1)
    np.testing.assert_allclose(rows["data"], [[[[0, 0]], [[0, 0]], [[200, 200]]]], atol=1e-4)
    assert rows["n"].tolist() == [2]


def test_several_data_layers_lie_side_by_side():
    write_lmdb("db")
    with h5py.File("targets.h5", "w") as file:
        file["target"] = np.arange(22.0).reshape(11, 2)
    write("list.txt", "targets.h5")
    job = job_of(
        'type: "DummyData" top: "ones" dummy_data_param {'
        " shape { dim: [3, 1] } data_filler { value: 1 } }",
        'type: "Data" top: "data" data_param { source: "db" batch_size: 3 }'
        " transform_param { scale: 2 }",
        'type: "HDF5Data" top: "target" hdf5_data_param { source: "list.txt" batch_size: 3 }',
    )
    expected = {
        "data": 2.0 * IMAGES[:6],
        "target": np.arange(12).reshape(6, 2),
        "ones": np.ones((6, 1)),
    }
    np.testing.assert_equal(first_rows(job, 2), expected)


@pytest.mark.parametrize(
    "layer",
    [
        'type: "MemoryData" memory_data_param { batch_size: 2 channels: 3 height: 4 width: 4 }',
        'type: "DummyData" dummy_data_param { num: 2 channels: 3 height: 4 width: 4 }',
        'type: "ImageData" image_data_param { source: "gone" batch_size: 2 new_height: 4 new_width: 4 }',
        'type: "Data" data_param { source: "gone" batch_size: 2 } transform_param { mean_file: "m" }',
    ],
)
def test_a_shape_that_the_files_give_needs_no_data(layer):
    write_mean("m", np.zeros((3, 4, 4)))
    assert singax.compile(job_of(f'top: "data" top: "label" {layer}')).fields["data"].shape == (
        2,
        3,
        4,
        4,
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("batch_size: 4", "", ":2: it needs a batch_size"),
        ("scale: 0.01", "scale: 1", ":3: its scale or crop_size differs"),
        (
            "scale: 0.01",
            "scale: 0.01 blur: 2",
            ':2: layer "in": transform_param: unknown field "blur"',
        ),
        ("mean_value: 90", 'mean_value: 9 mean_file: "m"', "mean_file or mean_value, not both"),
        ("mean_value: 90", "mean_value: [1, 2]", '"value" has 2 numbers, but there are 3 channels'),
    ],
)
def test_a_wrong_data_layer_is_refused_with_its_line(old, new, cause):
    message = refusal(singax.load_job, write_project(net=NET.replace(old, new, 1)))
    assert cause in message


def test_hdf5_of_integers_trains_with_labels_that_are_floats():
    with h5py.File("a.h5", "w") as file:
        file.update(data=IMAGES.astype(np.int64) // 100, label=LABELS.reshape(11, 1) * 1.0)
    write("list.txt", "a.h5")
    data = 'top: "data" top: "label" hdf5_data_param { source: "list.txt" batch_size: 4 shuffle: true }'
    net = write(
        "n.prototxt",
        f'layer {{ type: "HDF5Data" {data} }}' + NET[NET.index('layer { name: "fc"') :],
    )
    job = singax.load_job(net, {"updater.lr": 0.05})
    assert job.train.shuffles
    assert singax.train(job, "run", progress=False).summary.metrics["test"]["accuracy"] == 1
