"""Trains with each solver and learning-rate policy in Caffe and singax, from the same weights."""

import itertools
import math
from pathlib import Path

import h5py
import numpy as np

import singax
from compare_caffe.real import run_in_caffe
from singax.runs.weights import read_weights

IN_CAFFE = Path(__file__).with_name("solvers_in_caffe.py")
STEPS = 20
LEAST_MOVE = 0.02
"""How far the weights must move for a case to count: unmoved ones would agree under any solver."""

# A large delta shows on which side of the root it is added.
SOLVERS = {
    "SGD": "base_lr: 0.1 momentum: 0.9",
    "Nesterov": "base_lr: 0.1 momentum: 0.8",
    "AdaGrad": "base_lr: 0.1 delta: 0.01",
    "RMSProp": "base_lr: 0.02 rms_decay: 0.9 delta: 0.01",
    "AdaDelta": "base_lr: 0.9 momentum: 0.95 delta: 0.001",
    "Adam": "base_lr: 0.05 momentum: 0.8 momentum2: 0.99 delta: 0.01",
}
POLICIES = {
    "fixed": "",
    "step": "gamma: 0.5 stepsize: 6",
    "exp": "gamma: 0.9",
    "inv": "gamma: 0.1 power: 0.75",
    "multistep": "gamma: 0.5 stepvalue: 4 stepvalue: 11 stepvalue: 11",
    "poly": "power: 0.5",
    "sigmoid": "gamma: -0.4 stepsize: 10",
}
# Four extras against seven policies, so that each solver meets every extra.
EXTRAS = [
    "weight_decay: 0.02",
    'weight_decay: 0.01 regularization_type: "L1"',
    "weight_decay: 0.02 clip_gradients: 0.4",
    "weight_decay: 0.02 clip_gradients: 1.0 iter_size: 3",
]
NET = """
layer { name: "data" type: "HDF5Data" top: "data" top: "label"
  hdf5_data_param { source: "FOLDER/files.txt" batch_size: 4 } }
layer { name: "ip1" type: "InnerProduct" bottom: "data" top: "ip1"
  param { lr_mult: 1 decay_mult: 2 } param { lr_mult: 0 }
  inner_product_param { num_output: 6 weight_filler { type: "xavier" } bias_filler { value: 0.1 } } }
layer { name: "tanh" type: "TanH" bottom: "ip1" top: "ip1" }
layer { name: "ip2" type: "InnerProduct" bottom: "ip1" top: "ip2"
  param { lr_mult: 0.5 } param { lr_mult: 2 decay_mult: 0 }
  inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip2" bottom: "label" top: "loss" }
"""


def write_net(folder):
    """Write the net and its data, whose 22 rows do not fill the last batch, so reading wraps."""
    labels = np.arange(22) % 3
    with h5py.File(folder / "rows.h5", "w") as file:
        file["data"] = np.float32(np.random.default_rng(0).normal(np.eye(5)[labels]))
        file["label"] = np.float32(labels)
    (folder / "files.txt").write_text(f"{folder}/rows.h5\n")
    (folder / "net.prototxt").write_text(NET.replace("FOLDER", str(folder)))


def write_solvers(folder):
    cases = zip(itertools.product(SOLVERS, POLICIES), itertools.cycle(EXTRAS))
    for (solver, policy), extras in cases:
        path = folder / f"{solver}_{policy}.prototxt"
        path.write_text(
            f'net: "{folder}/net.prototxt" max_iter: {STEPS} random_seed: 1 solver_mode: CPU\n'
            f'type: "{solver}" {SOLVERS[solver]} lr_policy: "{policy}" {POLICIES[policy]}\n'
            f"{extras} snapshot_after_train: false\n"
        )
        yield f"{solver}, {policy}, {extras}", path


def compare(folder):
    """Yield each solver case's name, and the largest difference between the final weights."""
    write_net(folder)
    cases = dict(write_solvers(folder))
    run_in_caffe(IN_CAFFE, *cases.values())
    for name, path in cases.items():
        job = singax.load_job(path, weights=f"{path}.start.caffemodel")
        singax.train(job, run := path.with_suffix(".run"), progress=False)
        ours, theirs = read_weights(run), np.load(f"{path}.npz")
        moved = abs(theirs["ip2.bias"]).max() >= LEAST_MOVE  # it starts at 0
        yield name, max(abs(ours[k] - theirs[k]).max() for k in theirs) if moved else math.inf
