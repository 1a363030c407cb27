"""Checks that imported data layers give Caffe's batches in Caffe's order, past the end of an epoch."""

import itertools
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

import singax
from compare_caffe.real import run_in_caffe
from singax.data import augment, open_data, train_batches

BATCHES = 4
DATA = 'type: "Data" data_param { batch_size: 5 '
IMAGES = 'type: "ImageData" image_data_param { batch_size: 5 '
CASES = {
    "LMDB": DATA + 'source: "lmdb" backend: LMDB }',
    "LMDB, grey": DATA + 'source: "grey" backend: LMDB } transform_param { scale: 0.004 }',
    "LMDB, encoded": DATA + 'source: "png" backend: LMDB } transform_param { force_color: true }',
    "LevelDB": DATA + 'source: "leveldb" }',
    "LevelDB, rewritten": 'type: "Data" data_param { batch_size: 250 source: "worn" }',
    "mean file, crop, scale": DATA + 'source: "lmdb" backend: LMDB } '
    'transform_param { mean_file: "mean.binaryproto" crop_size: 6 scale: 0.01 }',
    "mean values": DATA + 'source: "leveldb" } transform_param { mean_value: [104, 117, 123] }',
    "ImageData": IMAGES + 'source: "same.txt" root_folder: "same/" }',
    "ImageData, resized": IMAGES
    + 'source: "any.txt" root_folder: "any/" new_height: 12 new_width: 17 }',
    "ImageData, grey": IMAGES + 'source: "same.txt" root_folder: "same/" is_color: false }',
    "HDF5Data": 'type: "HDF5Data" hdf5_data_param { batch_size: 5 source: "files.txt" }',
    "DummyData": 'type: "DummyData" dummy_data_param { shape { dim: [5, 2, 3] } shape { dim: 5 } '
    "data_filler { value: 2.5 } data_filler { value: 1 } }",
}
# OpenCV resizes and makes grey in fixed point, which may round a pixel the other way.
ROUNDED = ("ImageData, resized", "ImageData, grey")


def write_inputs(folder):
    random = np.random.default_rng(0)
    for name in ("same", "any"):
        (folder / name).mkdir()
        for number in range(13):
            size = (9, 11) if name == "same" else random.integers(5, 60, 2)
            pixels = random.integers(256, size=(*size, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
        (folder / f"{name}.txt").write_text("".join(f"{n}.png {n % 4}\n" for n in range(13)))
    for name, rows in (("a.h5", 7), ("b.h5", 4)):
        with h5py.File(folder / name, "w", libver="earliest") as file:
            file["data"], file["label"] = random.normal(size=(rows, 2, 3)), np.arange(rows) * 1.0
    (folder / "files.txt").write_text("a.h5\nb.h5\n")
    for number, layer in enumerate(CASES.values()):
        text = f'layer {{ name: "in" top: "data" top: "label" {layer} }}\n'
        text += 'layer { name: "out" type: "Power" bottom: "data" top: "out" }'
        (folder / f"{number}.prototxt").write_text(text)


def compare(folder):
    write_inputs(folder)
    run_in_caffe(Path(__file__).with_name("data_in_caffe.py"), folder, BATCHES)
    for number, name in enumerate(CASES):
        job = singax.load_job(folder / f"{number}.prototxt", root=folder)
        data, train = open_data(job.data, seed=0), job.train
        order = {"batch_size": train.batch_size, "shuffle": train.shuffles, "seed": 0}
        batches = train_batches(
            data.train, ["data", "label"], wrap_around=train.wrap_around, **order
        )
        ours = [
            augment(job.data, data.schema, batch, training=False)
            for batch in itertools.islice(batches, BATCHES)
        ]
        theirs = np.load(folder / f"{number}.prototxt.npz")
        errors = [
            np.abs(np.stack([batch[field] for batch in ours]) - theirs[blob]).max()
            for field, blob in (("data", "out"), ("label", "label"))
        ]
        yield name, float(max(errors[0] - (name in ROUNDED), errors[1]))
