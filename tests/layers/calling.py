"""Running one layer on arrays, without a net around it."""

import jax
import numpy as np
import yaml

from singax.layers import LAYERS, Context

# The cases are tiny, so nearly all of the time goes into compiling them.
QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def quick_jit(function):
    return jax.jit(function, compiler_options=QUICK)


def parse(text):
    """A layer from what follows ``type:`` in a job file."""
    return LAYERS.parse(yaml.safe_load(f"{{type: {text}}}"))


def specs(inputs):
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)


def variables(layer, inputs, dtype=np.float32):
    """Random parameters, since zero biases and unit scales hide mistakes, and fresh state."""
    rng = np.random.default_rng(1)
    params = {k: rng.normal(0, 0.5, p.shape) for k, p in layer.parameters(*specs(inputs)).items()}
    state = {k: np.full(s.shape, s.fill) for k, s in layer.state(*specs(inputs)).items()}
    return jax.tree.map(lambda array: array.astype(dtype), (params, state))


def call(layer, params, state, inputs, phase="test", masks=(), weights=None):
    """The outputs, their masks and the new state."""
    masks = (*masks, *[None] * (len(inputs) - len(masks)))
    context = Context(phase, lambda: jax.random.key(0), weights=weights, masks=masks)
    outputs, state = layer(params, state, inputs, context)
    arrays = [y for y in outputs if not isinstance(y, dict)]
    return outputs, [layer.mask(y, inputs, context) for y in arrays], state


def run(text, *inputs, params=None, phase="test", masks=()):
    """The first output of a layer, compiled; ``jax.grad`` can go through it."""
    layer = parse(text)
    inputs = tuple(x if isinstance(x, jax.Array) else np.asarray(x) for x in inputs)
    layer.check(*specs(inputs))
    drawn, state = variables(layer, inputs)
    chosen = drawn if params is None else params
    return jax.jit(lambda *xs: call(layer, chosen, state, xs, phase, masks)[0][0])(*inputs)
