import jax
import numpy as np
import optax
import pytest

from singax.graph.variables import Parameter
from singax.layers.initializers import Constant
from singax.updaters import Muon

SHAPES = {"wide": (3, 7), "tall": (6, 2), "conv": (2, 2, 3, 4), "bias": (5,)}


def orthogonalised(update):
    """Newton-Schulz iterations apply their polynomial to each singular value."""
    matrix = update.reshape(-1, update.shape[-1])
    u, s, v = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s @ v).reshape(update.shape) * max(1, matrix.shape[1] / matrix.shape[0]) ** 0.5


@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_follows_its_definition_and_leaves_vectors_to_adamw(nesterov):
    random = np.random.default_rng(0)

    def draw():
        return {k: random.normal(size=shape).astype(np.float32) for k, shape in SHAPES.items()}

    muon = Muon(lr=0.2, adam_lr=0.05, weight_decay=0.1, nesterov=nesterov)
    chain = muon.chain(0.1, {k: Parameter(shape, Constant()) for k, shape in SHAPES.items()})
    adamw, params, update = optax.adamw(0.025, weight_decay=0.1), draw(), jax.jit(chain.update)
    state, moments, velocity = (
        chain.init(params),
        adamw.init(params["bias"]),
        dict.fromkeys(SHAPES, 0),
    )
    for _ in range(3):
        grads = draw()
        updates, state = update(grads, state, params)
        expected, moments = adamw.update(grads["bias"], moments, params["bias"])
        np.testing.assert_allclose(updates["bias"], expected, atol=1e-6)
        for name in ("wide", "tall", "conv"):
            velocity[name] = 0.95 * velocity[name] + grads[name]
            direction = grads[name] + 0.95 * velocity[name] if nesterov else velocity[name]
            expected = -0.1 * (orthogonalised(direction) + 0.1 * params[name])
            np.testing.assert_allclose(updates[name], expected, atol=1e-5)
