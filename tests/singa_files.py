"""SINGA's files, written byte by byte, and small jobs in its syntax."""

import struct
from pathlib import Path

import numpy as np
from small_jobs import write

import singax
from singax.runs.weights import read_weights


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def field(number, value):
    if isinstance(value, bytes):
        return varint(8 * number + 2) + varint(len(value)) + value
    return varint(8 * number) + varint(int(value))


def record(values, label=0):
    shape = b"".join(field(1, size) for size in values.shape)
    if values.dtype == np.uint8:
        return shape + field(2, label) + field(3, values.tobytes())
    return shape + field(2, label) + field(4, values.astype("<f4").tobytes())


def write_bytes(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return Path(path)


def write_kvfile(path, values):
    parts = (part for number, value in enumerate(values) for part in (b"%05d" % number, value))
    return write_bytes(path, b"".join(struct.pack("<Q", len(part)) + part for part in parts))


def write_records(path, x, y=None):
    return write_kvfile(path, map(record, x, np.zeros(len(x)) if y is None else y))


def write_checkpoint(path, arrays):
    names = b"".join(field(3, 1) + field(4, name.encode()) for name in arrays)
    blobs = (
        b"".join(field(1, size) for size in array.shape) + field(2, array.astype("<f4").tobytes())
        for array in arrays.values()
    )
    return write_bytes(path, names + b"".join(field(5, blob) for blob in blobs))


def layer(name, kind, sources="", more="", params=""):
    """One line. ``sources`` and ``params`` are names with spaces between them."""
    listed = [f'srclayers: "{source}"' for source in sources.split()]
    listed += [f'param {{ name: "{param}" init {{ std: 0.1 }} }}' for param in params.split()]
    return f'layer {{ name: "{name}" type: {kind} {" ".join(listed)} {more} }}'


def store(shape, more="", batch=4, kind="kRecordInput", path="train.bin", phase=""):
    conf = f'path: "{path}" batchsize: {batch} shape: {list(shape)} {more}'
    return layer("data", kind, more=f"store_conf {{ {conf} }} {phase}")


def dense(name, source, units, more="", params=None):
    conf = f"innerproduct_conf {{ num_output: {units} {more} }}"
    return layer(
        name, "kInnerProduct", source, conf, f"{name}_w {name}_b" if params is None else params
    )


def classifier(source="data", classes=3):
    return [dense("ip", source, classes), layer("loss", "kSoftmaxLoss", "ip data")]


def write_conf(*layers, net="", top="", updater="", alg="kBP", steps=1, name="job.conf"):
    """The first layer is on line 3."""
    head = f"train_steps: {steps} train_one_batch {{ alg: {alg} }} updater {{ {updater} }} {top}"
    return write(name, "\n".join([head, f"neuralnet {{ {net}", *layers, "}"]))


def trained(path, out="run", overrides=(), **options):
    job = singax.load_job(path, overrides, **options)
    return singax.train(job, out, progress=False)


def weights(out="run"):
    return read_weights(Path(out))


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))
