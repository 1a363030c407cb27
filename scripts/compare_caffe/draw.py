"""The random choices of shapes, options and inputs from which a test case for a layer is made."""

import random

import numpy as np

from compare_caffe.prototxt import layer


class Draw(random.Random):
    """A random generator for one test case, which also collects the net's inputs and extra layers."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numpy = np.random.default_rng(self.getrandbits(32))
        self.inputs, self.files, self.before = {}, {}, ""
        self.phase, self.backward = "TRAIN", True

    def flip(self):
        return self.random() < 0.5

    def maybe(self, value):
        return value if self.flip() else None

    def number(self, low, high):
        return round(self.uniform(low, high), 2)

    def shape(self, axes=None, low=2, high=6):
        return [self.randint(low, high) for _ in range(axes or self.choice([2, 3, 4, 4]))]

    def axis(self, shape, first=0):
        """A random axis, and that axis as the prototxt gives it, which is sometimes negative."""
        axis = self.randrange(first, len(shape))
        return axis, axis - len(shape) if self.random() < 0.3 else axis

    def add(self, *links, **fields):
        self.before += layer(*links, **fields)

    def given(self, array):
        self.inputs[name := f"in{len(self.inputs)}"] = np.asarray(array, np.float32)
        return name

    def labels(self, count, shape):
        return self.given(self.numpy.integers(count, size=shape))

    def array(self, shape=None):
        """Add a random input and return its blob's name.

        Half of the images pass through a convolution first, so that singax holds them channel-last.
        """
        shape = self.shape() if shape is None else shape
        name = self.given(self.numpy.normal(size=shape))
        if len(shape) < 3 or self.flip():
            return name
        same_size = {"num_output": shape[1], "kernel_size": 1}
        self.add("Convolution", f"{name}_mixed", name, convolution_param=same_size)
        return f"{name}_mixed"
