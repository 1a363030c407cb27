"""All passes and kernels together, against the declared graph in plain JAX, on random nets."""

import jax
import numpy as np
import pytest
from compiler.random_nets import behaviour, random_net
from jax.sharding import Mesh
from small_jobs import slow

from singax import Net, layers
from singax.kernels import Kernels


def assert_like_the_reference(seed, kernels, phase, **settings):
    graph, fields, outputs = random_net(seed, **settings)
    (gradients, results), (true_gradients, true_results) = (
        behaviour(Net(graph, fields, each), outputs, phase, seed)
        for each in (kernels, Kernels("reference"))
    )
    # A gradient that is 0 in theory, such as a bias's before batch norm, has the others' rounding.
    rounding = 2e-4 * max(abs(each).max() for each in true_gradients.values())
    for name, true in true_gradients.items():
        np.testing.assert_allclose(gradients[name], true, 1e-3, rounding, False, name)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4, False), results, true_results
    )


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 7))])
def test_training_matches_the_reference(seed):
    assert_like_the_reference(seed, Kernels(), "train")


@pytest.mark.slow
@pytest.mark.optimized
def test_a_maximum_keeps_its_gradient_when_xla_computes_its_input_twice():
    graph, _, _ = random_net(96)
    assert graph.nodes[-1].layer == layers.GlobalMaxPool()
    assert_like_the_reference(96, Kernels(), "train")


@pytest.mark.parametrize("seed", [11, *map(slow, range(12, 15))])
def test_inference_with_packed_weights_matches_the_reference(seed):
    assert_like_the_reference(seed, Kernels().with_fixed_weights(), "test")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 23))
def test_a_mesh_matches_the_reference_on_one_device(seed):
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "model"))
    partitions = None, "data", "model", "none"
    assert_like_the_reference(seed, Kernels(mesh=mesh), "train", partition=partitions)
