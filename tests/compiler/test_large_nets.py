"""Whole nets at large sizes against float64 NumPy, which catches faults of XLA as well as ours."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from compiler.large_nets import FAMILIES, chain, classifier, fields, large_net, numpy_loss
from small_jobs import slow

from singax import Net, layers
from singax.kernels import Kernels, xla_faults
from singax.layers.layer import Spec

NETS = int(os.environ.get("SINGAX_LARGE_NETS", len(FAMILIES)))


def assert_like_numpy(graph, specs, seed=0):
    """Checks the loss, and each gradient along a random direction, with both kinds of kernels."""
    rng = np.random.default_rng(seed)
    nets = [Net(graph, specs, Kernels(mode)) for mode in ("auto", "reference")]
    params = {}
    for name, parameter in nets[0].parameters.items():
        fan_in = 1 if name == "n0.weight" and specs["x"].dtype == "int32" else None
        spread = (fan_in or np.prod(parameter.shape[:-1])) ** -0.5
        params[name] = rng.normal(0, spread, parameter.shape).astype("f")
    batch = {"x": rng.normal(size=specs["x"].shape).astype("f")}
    if specs["x"].dtype == "int32":
        batch["x"] = np.int32([rng.permutation(specs["x"].shape[1]) for _ in batch["x"]])
    batch["y"] = rng.integers(0, graph.nodes[-2].layer.units, specs["y"].shape, "int32")
    if "other" in specs:
        batch["other"] = rng.normal(0, 0.005, specs["other"].shape).astype("f")

    def in_float64(changes):
        wide = {k: v.astype(float) + changes.get(k, 0) for k, v in params.items()}
        return numpy_loss(graph, wide, batch)

    loss, step = in_float64({}), 1e-8
    directions = {name: rng.normal(size=each.shape) for name, each in params.items()}
    slopes = {k: (in_float64({k: step * d}) - loss) / step for k, d in directions.items()}
    for net in nets:
        state = net.statistics(jax.random.key(0))
        compute = jax.jit(jax.value_and_grad(net.loss, has_aux=True))
        (found, _), gradients = jax.device_get(compute(params, state, batch))
        assert found == pytest.approx(loss, rel=1e-4, abs=1e-6)
        for name, gradient in gradients.items():
            # Along a standard normal direction, an error shows at about the size of its norm.
            allowed = 1e-3 * float(np.linalg.norm(gradient)) + 2e-6
            slope = np.vdot(gradient, directions[name])
            assert slope == pytest.approx(slopes[name], abs=allowed), (name, net.kernels.mode)


@pytest.mark.optimized
@pytest.mark.parametrize("seed", [*map(slow, range(NETS))])
def test_a_large_net_has_numpys_loss_and_gradients(seed):
    assert_like_numpy(*large_net(seed), seed)


@pytest.mark.optimized
def test_a_scale_before_a_dense_layer_has_the_right_gradient_past_32768():
    assert_like_numpy(chain(layers.Scale(), *classifier(3)), fields((3, 40_000)))


@pytest.mark.optimized
def test_a_scale_before_a_matmul_has_the_right_gradient_past_32768():
    product = layers.Scale(), (layers.Matmul(), "last", "other"), layers.Flatten()
    other = {"other": Spec((1, 40_000, 3), "float32")}
    assert_like_numpy(chain(*product, *classifier(3)), fields((1, 3, 40_000)) | other)


AFTER_JAX_HAS_STARTED = """
import jax, numpy as np
jax.devices()
from singax import Net
x, w, g = (np.float32(np.random.default_rng(0).normal(size=s)) for s in [(3, 40000), (40000, 3), (3, 3)])
def long_sum(x, w, g):
    return ((g @ w.T) * x).sum(0)
print(np.allclose(jax.jit(long_sum)(x, w, g), long_sum(x, w, g), atol=1e-4))
"""


def run_with_flags(flags):
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", AFTER_JAX_HAS_STARTED]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


@pytest.mark.slow
def test_a_program_that_started_jax_first_is_protected_too():
    done = run_with_flags("")
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.slow
def test_a_flag_that_asks_for_the_faulty_fusion_is_obeyed_with_a_warning():
    done = run_with_flags("--xla_cpu_experimental_ynn_fusion_type=+reduce")
    assert done.stdout == f"{not xla_faults.FAULTY}\n"
    assert ("can then give wrong results" in done.stderr) == xla_faults.FAULTY
