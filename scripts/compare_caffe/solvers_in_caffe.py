"""Caffe's side of solvers.py: for each solver file, the weights before and after its steps."""

import sys

import caffe
import numpy as np

for path in sys.argv[1:]:
    solver = caffe.get_solver(path)
    solver.net.save(path + ".start.caffemodel")
    solver.solve()
    arrays = {
        name + "." + short_name: blob.data.T
        for name, blobs in solver.net.params.items()
        for short_name, blob in zip(("weight", "bias"), blobs)  # noqa: B905 (Python 3.6)
    }
    np.savez(path + ".npz", **arrays)
