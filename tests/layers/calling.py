"""Running one layer on arrays, without a net around it."""

import jax
import jax.numpy as jnp
import numpy as np
import yaml

from singax.layers import LAYERS, Context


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
    """The first output of a layer."""
    layer = parse(text)
    layer.check(*specs(inputs))
    drawn, state = variables(layer, inputs)
    params = jax.tree.map(jnp.asarray, drawn if params is None else params)
    return call(layer, params, state, inputs, phase, masks)[0][0]


def compiled(text, *inputs, **settings):
    """As `run`, in one program and with the result in NumPy."""
    return jax.device_get(jax.jit(lambda *xs: run(text, *xs, **settings))(*inputs))


def measured(text, *inputs, batch_size):
    """A metric over batches as evaluation makes them: the last one is filled with padding rows."""
    layer, parts = parse(text), []
    sums = jax.jit(lambda xs, weights: call(layer, {}, {}, xs, weights=weights)[0][0])
    for start in range(0, len(inputs[0]), batch_size):
        rows = np.arange(start, start + batch_size)
        batch = tuple(x.take(rows, 0, mode="wrap") for x in inputs)
        parts.append(jax.device_get(sums(batch, np.float32(rows < len(inputs[0])))))
    return layer.value(layer.merge(parts))
