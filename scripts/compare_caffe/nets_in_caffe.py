"""Caffe's side of nets.py and fillers.py: ``first``, ``again`` or ``fill``, then the cases' folders."""

import json
import os
import sys
import traceback
from pathlib import Path

import caffe
import numpy as np
from caffe.proto import caffe_pb2
from google.protobuf import text_format


def write_with_inputs(source, target, shapes):
    """Copy a prototxt in current syntax, with an Input layer in place of each database."""
    net = caffe_pb2.NetParameter()
    text_format.Merge(source.read_text(), net)
    databases = [layer for layer in net.layer if layer.type == "Data"]
    databases += [layer for layer in net.layers if layer.type == layer.DATA]
    for layer in databases:
        (net.layer or net.layers).remove(layer)
    for name in shapes if databases else ():
        net.input.append(name)
        net.input_shape.add().dim.extend(shapes[name])
    target.write_text(str(net))


def load(folder):
    case = json.loads((folder / "case.json").read_text())
    write_with_inputs(folder / "net.prototxt", folder / "fed.prototxt", case["shapes"])
    return caffe.Net(str(folder / "fed.prototxt"), getattr(caffe, case["phase"]))


def forward(net, folder):
    for name, array in np.load(str(folder / "inputs.npz")).items():
        net.blobs[name].data[...] = array
    objective = net._forward(0, len(net.layers) - 1)
    blobs = {name: blob.data.copy() for name, blob in net.blobs.items() if "_split_" not in name}
    return dict(blobs, **{"the objective": objective})


def randomise(net):
    """Set random weights that keep activations near 1, and hide no mistake behind a 0 or a 1."""
    rng = np.random.RandomState(0)
    for layer in net.layers:
        for index, blob in enumerate(layer.blobs):
            shape = blob.data.shape
            if layer.type == "BatchNorm":
                blob.data[...] = rng.uniform(-1 if index == 0 else 2, 3, shape)
            elif layer.type == "Scale" and index == 0:
                blob.data[...] = rng.uniform(0.5, 1, shape)
            else:
                blob.data[...] = rng.normal(0, np.prod(shape[1:] or 9) ** -0.5, shape)


def first(folder):
    net = load(folder)
    randomise(net)
    net.save(str(folder / "before.caffemodel"))
    np.savez(str(folder / "outputs.npz"), **forward(net, folder))
    net.save(str(folder / "after.caffemodel"))
    net.backward()
    np.savez(str(folder / "input_gradients.npz"), **{k: net.blobs[k].diff for k in net.inputs})
    for blob in (blob for layer in net.layers for blob in layer.blobs):
        blob.data[...] = blob.diff
    net.save(str(folder / "gradients.caffemodel"))


def again(folder):
    net = load(folder)
    net.copy_from(str(folder / "ours.caffemodel"))
    np.savez(str(folder / "outputs_again.npz"), **forward(net, folder))


def fill(folder):
    caffe.set_random_seed(0)
    load(folder).save(str(folder / "filled.caffemodel"))


def main(action, *folders):
    for folder in folders:
        if os.fork() == 0:  # Caffe aborts at any mistake, which must not end the other cases.
            try:
                {"first": first, "again": again, "fill": fill}[action](Path(folder))
            except Exception:
                traceback.print_exc()
            os._exit(0)
        os.wait()


main(*sys.argv[1:])
