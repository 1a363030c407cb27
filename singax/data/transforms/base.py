"""What a transform is, and the registry of those that a job can name."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from singax.base.errors import InputError
from singax.base.options import Name
from singax.base.registry import Component, Registry
from singax.data.schema import Schema


@dataclass(frozen=True)
class TransformContext:
    """What a transform may depend on besides its input."""

    training: bool
    keys: jax.Array
    """One random key per row, made from the seed, the step and the row's place in the batch."""
    statistics: Mapping[str, np.ndarray]
    """What `Transform.fit` returned, flattened."""
    schema: Schema

    def uniform(self, shape: tuple[int, ...] = (), low: Any = 0.0, high: Any = 1.0) -> jax.Array:
        """``[batch, *shape]`` draws from [low, high). Every call gives the same ones."""
        return low + (high - low) * jax.vmap(lambda key: jax.random.uniform(key, shape))(self.keys)


class Transform(Component):
    """Options, and a pure JAX function of a batch that runs inside the compiled step::

        @register_transform("noise")
        class Noise(Transform):
            std: float = 0.1

            def apply(self, x, context):
                if not context.training:
                    return x
                draw = jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))
                return x + self.std * draw(context.keys)

    The shape of the result must be the same in training and outside it.
    """

    fields: tuple[Name, ...] | None = None
    """The fields to act on, each with its own random draws. By default x (if there is none,
    the first field), and x2 of pairs."""

    @abstractmethod
    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        """Transform one field's float32 ``[batch, ...]``. Images come with their channels last."""

    def fit(self, batches: Iterable[np.ndarray]) -> Mapping[str, np.ndarray]:
        """Statistics to store, from the training rows as the earlier transforms leave them."""
        return {}

    def apply_to_others(
        self, batch: Mapping[str, jax.Array], context: TransformContext
    ) -> Mapping[str, jax.Array]:
        """New values for fields that must follow the transformed one, as labels follow mixup."""
        return {}

    def targets(self, schema: Schema) -> tuple[str, ...]:
        names = self.fields or (schema.input_name, *(["x2"] if "x2" in schema.encodings else []))
        for name in names:
            if schema.encoding(name).field.classes:
                raise InputError(f"{name} holds text, which cannot be transformed")
        return names


def image_size(x: jax.Array) -> tuple[int, int]:
    if x.ndim != 4:
        message = f"it needs images, [height, width, channels], but a row is {list(x.shape[1:])}"
        raise InputError(message, hint="a grey image has one channel" if x.ndim == 3 else None)
    return x.shape[1], x.shape[2]


TRANSFORMS = Registry("transform", Transform)  # type: ignore[type-abstract]
register_transform = TRANSFORMS.register
