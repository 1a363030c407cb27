import jax
import jax.numpy as jnp
import numpy as np
import pytest

from singax.kernels import Kernels


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SINGAX_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.normal(size=shape).astype(np.float32)


@pytest.fixture
def forced(instruction_sets, monkeypatch):
    """``forced(call, kernel, instruction_set)`` is ``call(kernels, ...)`` with that kernel."""

    def force(call, kernel, instruction_set=instruction_sets[0]):
        def run(*operands):
            plain = Kernels("reference")
            with plain.recording() as made:
                jax.eval_shape(lambda: call(plain, *operands))
            monkeypatch.setenv("SINGAX_ISA", instruction_set)
            kernels = Kernels(pinned={made[0].operation: kernel})
            with kernels.recording() as made:
                results = call(kernels, *operands)
            assert made[0].kernel == kernel
            return results

        return run

    return force


@pytest.fixture
def agree(instruction_sets, forced, normal):
    """Checks kernels against the reference, in results and gradients, on each instruction set."""

    def check(call, operands, kernels, tolerance=2e-5):
        names = [(kernel, name) for kernel in kernels for name in instruction_sets]
        functions = [lambda *x: call(Kernels("reference"), *x)]
        functions += [forced(call, *name) for name in names]
        weights = jax.tree.map(lambda y: normal(*y.shape), jax.eval_shape(functions[0], *operands))

        def settled(weight, first, *others):
            # Rounding may put a value on the other side of a relu, where its gradient differs.
            return weight * jnp.stack([(y > 0) == (first > 0) for y in others]).all(0)

        @jax.jit
        def run(operands, weights):
            results, pullbacks = zip(*(jax.vjp(f, *operands) for f in functions), strict=True)
            weights = jax.tree.map(settled, weights, *results)
            return [(y, pullback(weights)) for y, pullback in zip(results, pullbacks, strict=True)]

        expected, *found = map(jax.tree.leaves, run(operands, weights))
        for name, arrays in zip(names, found, strict=True):
            for index, (got, want) in enumerate(zip(arrays, expected, strict=True)):
                atol = tolerance * max(1, np.abs(want).max())
                np.testing.assert_allclose(
                    got, want, 0, atol, equal_nan=False, err_msg=f"{name}, array {index}"
                )

    return check
