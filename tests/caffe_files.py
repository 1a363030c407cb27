"""A tiny Caffe classifier in each of its files, what it computes, and damage to do to files."""

from pathlib import Path

import lmdb
import numpy as np
from small_jobs import write

from singax.importers.caffe.schema import SCHEMA

_RANDOM = np.random.default_rng(0)
LABELS = np.arange(11) % 3
IMAGES = (
    _RANDOM.integers(100, size=(11, 3, 4, 5)) + 150 * np.eye(3)[LABELS, :, None, None]
).astype(np.uint8)
WEIGHT = _RANDOM.normal(size=(3, 60)).astype(np.float32) / 10
BIAS = np.array([0.1, 0.2, -0.3], np.float32)

BODY = """\
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc" inner_product_param { num_output: 3 } }
layer { name: "squash" type: "TanH" bottom: "fc" top: "fc" }
"""
DEPLOY = f"""\
input: "data"
input_shape {{ dim: [2, 3, 4, 5] }}
{BODY}layer {{ name: "prob" type: "Softmax" bottom: "fc" top: "prob" }}
"""
NET = f"""\
layer {{ name: "in" type: "Data" top: "data" top: "label" include {{ phase: TRAIN }}
  data_param {{ source: "data/train" batch_size: 4 }} transform_param {{ scale: 0.01 mean_value: 90 }} }}
layer {{ name: "in" type: "Data" top: "data" top: "label" include {{ phase: TEST }}
  data_param {{ source: "data/test" batch_size: 2 }} transform_param {{ scale: 0.01 mean_value: 90 }} }}
{BODY}layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }}
layer {{ name: "accuracy" type: "Accuracy" bottom: "fc" bottom: "label" top: "accuracy" }}
"""
SOLVER = """\
net: "models/net.prototxt"
base_lr: 0.1 lr_policy: "fixed" max_iter: 6
test_iter: 3 test_interval: 3 solver_mode: GPU
"""


def scores(prepared, weight=WEIGHT, bias=BIAS):
    return np.tanh(prepared.reshape(len(prepared), -1) @ weight.T + bias)


def probabilities(prepared, **weights):
    exponentials = np.exp(scores(prepared, **weights))
    return exponentials / exponentials.sum(1, keepdims=True)


def write_lmdb(path, images=IMAGES, labels=LABELS):
    Path(path).mkdir(parents=True)
    with lmdb.open(str(path)) as database, database.begin(write=True) as transaction:
        for number, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
            sizes = dict(zip(("channels", "height", "width"), image.shape, strict=True))
            datum = SCHEMA.message_class("Datum")(**sizes, data=image.tobytes(), label=label)
            transaction.put(b"%04d" % number, datum.SerializeToString())


def write_model(path="net.caffemodel", weight=WEIGHT):
    net = SCHEMA.message_class("NetParameter")()
    layer = net.layer.add(name="fc", type="InnerProduct")
    for array in (weight, BIAS):
        layer.blobs.add(data=array.ravel()).shape.dim.extend(array.shape)
    Path(path).write_bytes(net.SerializeToString())
    return path


def write_mean(path, mean):
    sizes = dict(zip(("channels", "height", "width"), mean.shape, strict=True))
    blob = SCHEMA.message_class("BlobProto")(num=1, **sizes, data=mean.ravel())
    Path(path).write_bytes(blob.SerializeToString())
    return path


def write_project(folder=".", net=NET, data=True):
    """The solver's path. It and the net name other files from ``folder``."""
    write(f"{folder}/models/net.prototxt", net)
    if data:
        write_lmdb(f"{folder}/data/train")
        write_lmdb(f"{folder}/data/test", IMAGES[:6], LABELS[:6])
    return write(f"{folder}/models/solver.prototxt", SOLVER)


def mutated(content, random, words=()):
    """The bytes with a few changed, cut out, repeated, or replaced by one of ``words``."""
    content = bytearray(content)
    for _ in range(random.integers(1, 4)):
        start = int(random.integers(len(content) + 1))
        span = slice(start, start + int(random.choice([1, 1, 2, 8, 40])))
        edits = [random.bytes(1), b"", content[span] * 2, *words]
        content[span] = edits[random.integers(len(edits) if random.integers(2) else 3)]
    return bytes(content[: random.integers(len(content) + 1)] if random.random() < 0.1 else content)
