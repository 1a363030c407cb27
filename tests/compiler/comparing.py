"""Comparing an optimized net of padded sequences with its declared graph in plain JAX."""

import jax
import numpy as np
from small_jobs import assert_close


def assert_same_as_the_reference(net_of, output, lengths):
    """``net_of(mode)`` gives one ``output``, dropout included, and the same gradients in both modes."""
    rng, plain = np.random.default_rng(0), net_of("reference")
    given = {k: rng.normal(0, 0.5, p.shape).astype("f") for k, p in plain.parameters.items()}
    given["x"] = rng.normal(size=plain.fields["x"].shape).astype("f")

    def behaviour(net):
        def score(given):
            batch = {"x": given["x"], "length": np.int32(lengths)}
            outputs, _ = net.apply(given, {}, batch, phase="train", key=jax.random.key(0))
            return jax.numpy.sin(outputs[output]).sum(), outputs

        gradients, outputs = jax.jit(jax.grad(score, has_aux=True))(given)
        return gradients | outputs

    assert_close(behaviour(net_of("auto")), behaviour(plain), 1e-4)
