"""Token and position embeddings, one-hot encoding, and a free learned parameter."""

from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.base.errors import InputError
from singax.base.options import Count, Integer, Natural
from singax.kernels.operations.recurrent import lookup
from singax.layers import masks
from singax.layers.initializers import Constant, Gaussian
from singax.layers.layer import (
    Arrays,
    Context,
    Indices,
    Inputs,
    Layer,
    Param,
    Result,
    Spec,
    register_layer,
)
from singax.layers.shapes import check_sequence, show


@register_layer("embed")
class Embed(Layer):
    """Token embedding: integer ids ``[batch, ...]`` to vectors ``[batch, ..., units]``.

    Each id selects a row of ``weight``, which is ``[vocab, units]`` and starts standard normal.
    """

    vocab: Count
    """The vocabulary size. Token ids run from 0 to ``vocab - 1``."""
    units: Count
    """The embedding dimension."""
    padding: Integer | None = None
    """The id of the padding token. Its positions give zeros, and are masked in the layers that
    follow.
    """
    bias: bool = False
    """Whether to add a learned ``bias`` to every embedding vector."""

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        weight = {"weight": Param((self.vocab, self.units), Gaussian())}
        return weight | ({"bias": Param((self.units,), Constant())} if self.bias else {})

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        return {0: Indices(self.vocab, self.padding)}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        tokens = inputs[0].astype(jnp.int32)
        if self.padding is None:
            return (self._vectors(params, tokens),), state
        valid = tokens != self.padding
        vectors = self._vectors(params, jnp.where(valid, tokens, 0))
        return (jnp.where(valid[..., None], vectors, 0),), state

    def _vectors(self, params: Arrays, tokens: Array) -> Array:
        vectors = lookup(params["weight"], tokens)
        return vectors + params["bias"] if self.bias else vectors

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        if self.padding is None or inputs[0].ndim != 2:
            return context.masks[0]
        return masks.intersection([context.masks[0], inputs[0] != self.padding])


@register_layer("position_embed")
class PositionEmbed(Layer):
    """Positional embedding: adds a vector for each position to ``[batch, time, features]``.

    The learned table ``weight`` is ``[max_length, features]`` and starts standard normal. Masked
    positions are skipped in the numbering, so left padding does not shift a sequence.
    """

    max_length: Count | None = None
    """The longest sequence that the position table covers. By default the input's length."""
    mode: Literal["learned", "sinusoidal"] = "learned"
    """Whether the position vectors are learned or fixed. With ``sinusoidal``, features ``2i`` and
    ``2i + 1`` are the sine and cosine of ``position / 10000 ** (2i / features)``, and there is no
    parameter.
    """
    offset: Natural = 0
    """The number of the first position. The table has this many more rows, which are never read, as
    RoBERTa's has 2.
    """

    def check(self, *inputs: Spec) -> None:
        check_sequence(inputs[0])
        length = inputs[0].shape[1]
        if self.max_length is not None and length > self.max_length:
            raise InputError(
                f"its input has {length} positions, and max_length is {self.max_length}",
                hint="raise max_length, or use shorter sequences",
            )

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        _, length, features = inputs[0].shape
        shape = (self.offset + (self.max_length or length), features)
        return {"weight": Param(shape, Gaussian())} if self.mode == "learned" else {}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,), mask = inputs, context.masks[0]
        # Text generation calls the net on other lengths than it was built for.
        self.check(Spec(x.shape, x.dtype))
        _, length, features = x.shape
        if self.mode == "learned":
            table = params["weight"][self.offset : self.offset + length]
        else:
            table = jnp.asarray(_sinusoids(self.offset + length, features)[self.offset :], x.dtype)
        if mask is None:
            return (context.kernels.shift(x, table),), state
        return (x + table[jnp.maximum(mask.cumsum(1) - 1, 0)],), state


@register_layer("position_embed_2d")
class PositionEmbed2d(Layer):
    """A vision transformer's positional embedding, which is resized to suit the image.

    The first input is the tokens, ``[batch, extra + height * width, features]``: any class tokens,
    and then the patches row by row. The second is the patches as an image, and supplies only
    ``height`` and ``width``.

    ``weight`` has a row for each extra token and each cell of ``grid``, and starts normal with
    deviation 0.02. The cells are resized to ``height`` by ``width`` bicubically, as PyTorch's
    ``interpolate`` does with ``align_corners=False``, and the result is added to the tokens.
    """

    grid: tuple[Count, Count]
    """The number of rows and of columns of patches that ``weight`` is stored for."""

    arity: ClassVar = (2, 2)

    def check(self, *inputs: Spec) -> None:
        tokens, patches = inputs
        check_sequence(tokens)
        if patches.ndim != 4 or _extra_tokens(tokens, patches) < 0:
            raise InputError(
                f"its second input, {show(patches.shape)}, is not an image of the patches",
                hint="list the tokens first, and the conv layer that made the patches second",
            )

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        rows = _extra_tokens(*inputs) + self.grid[0] * self.grid[1]
        return {"weight": Param((rows, inputs[0].shape[-1]), Gaussian(std=0.02))}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x, patches), table = inputs, params["weight"]
        masks.refuse(context.masks[0], "the patches of an image have no padding", "remove the mask")
        if patches.shape[1:3] != self.grid:
            extra = _extra_tokens(x, patches)
            cells = table[extra:].reshape(*self.grid, -1)
            for axis, (old, new) in enumerate(zip(self.grid, patches.shape[1:3], strict=True)):
                weights = jnp.asarray(bicubic_matrix(old, new), table.dtype)
                cells = jnp.moveaxis(jnp.tensordot(weights, cells, (1, axis)), 0, axis)
            table = jnp.concatenate([table[:extra], cells.reshape(-1, x.shape[-1])])
        return (context.kernels.shift(x, table),), state


@register_layer("parameter")
class Learned(Layer):
    """A free parameter, such as a class token: outputs ``weight`` once for each example.

    The output is ``[batch, *shape]``, and the input supplies only the batch size. ``weight`` starts
    at 0.
    """

    shape: tuple[Count, ...]
    """The shape of the learned ``weight``, without the batch axis."""

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return {"weight": Param(self.shape, Constant())}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (jnp.broadcast_to(params["weight"], (inputs[0].shape[0], *self.shape)),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return None


@register_layer("one_hot")
class OneHot(Layer):
    """One-hot encoding: class indices ``[batch, ...]`` to ``[batch, ..., classes]``."""

    classes: Count
    """The number of classes, which is the size of the new last axis."""

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        return {0: Indices(self.classes)}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (
            jax.nn.one_hot(inputs[0].astype(jnp.int32), self.classes, dtype=jnp.float32),
        ), state


def _extra_tokens(tokens: Spec | Array, patches: Spec | Array) -> int:
    return tokens.shape[1] - patches.shape[1] * patches.shape[2]


def bicubic_matrix(old: int, new: int) -> np.ndarray:
    """The ``[new, old]`` matrix of PyTorch's cubic resizing along one axis.

    Its kernel has a = -0.75 and repeats the edges, where JAX's has a = -0.5 and leaves them out.
    """
    a = -0.75
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    picked = taps.clip(0, old - 1)[..., None] == np.arange(old)
    return np.einsum("nt,nto->no", weights, picked)


def _sinusoids(length: int, features: int) -> np.ndarray | Array:
    """The Transformer's fixed position encodings, ``[length, features]``."""
    feature = np.arange(features)
    xp = jnp if jax.export.is_symbolic_dim(length) else np  # an export leaves it open
    angles = xp.arange(length)[:, None] / 10000 ** (feature // 2 * 2 / features)
    return xp.where(feature % 2, xp.cos(angles), xp.sin(angles))
