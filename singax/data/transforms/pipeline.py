"""Fitting a list of transforms on the training rows, and applying the list to a batch."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from singax.base.errors import Problems
from singax.data.dataset import Dataset
from singax.data.encodings.channels_first import ChannelsFirst
from singax.data.schema import Schema
from singax.data.transforms.base import Transform, TransformContext


def apply_transforms(
    transforms: Sequence[Transform],
    schema: Schema,
    batch: Mapping[str, Any],
    *,
    key: jax.Array | None,
    rows: jax.Array | None,
    training: bool,
) -> dict[str, jax.Array]:
    """Apply transforms in order to a batch, with the statistics that ``schema`` stores.

    See `singax.data.augment` for ``key`` and ``rows``.
    """
    result = dict(batch)
    for number, (transform, stored) in enumerate(zip(transforms, schema.statistics, strict=True)):
        statistics = {name: np.array(values, np.float32) for name, values in stored.items()}
        for name in transform.targets(schema):
            if name not in result:
                continue
            x = _channels_last(schema, name, jnp.asarray(result[name], jnp.float32))
            keys = _row_keys(
                key, f"{number}/{name}", jnp.arange(x.shape[0]) if rows is None else rows
            )
            context = TransformContext(training, keys, statistics, schema)
            with jax.named_scope(transform.type_name):
                x = transform.apply(x, context)
                result[name] = x.transpose(0, 3, 1, 2) if _is_channels_first(schema, name, x) else x
                result |= transform.apply_to_others(result, context)
    return result


def _is_channels_first(schema: Schema, name: str, x: Any) -> bool:
    return x.ndim == 4 and isinstance(schema.encodings[name], ChannelsFirst)


def _channels_last(schema: Schema, name: str, x: Any) -> Any:
    """Transpose an imported net's images to channels-last, the layout of every transform.

    XLA cancels the transposes between two transforms.
    """
    return x.transpose(0, 2, 3, 1) if _is_channels_first(schema, name, x) else x


def _row_keys(key: jax.Array | None, purpose: str, rows: jax.Array) -> jax.Array:
    key = jax.random.key(0) if key is None else key
    key = jax.random.fold_in(key, zlib.crc32(f"transform/{purpose}".encode()))
    return jax.vmap(lambda row: jax.random.fold_in(key, row))(rows)


def fit_transforms(transforms: Sequence[Transform], schema: Schema, train: Dataset) -> Schema:
    """Fit each transform in order, and return the schema with their statistics and shapes."""
    for number, transform in enumerate(transforms):
        problems = Problems()
        with problems.gather(subject=f"transform {number + 1} ({transform.type_name})"):
            names = transform.targets(schema)
            fitted = transform.fit(
                _transformed_batches(transforms[:number], schema, train, names[0])
            )
            statistics = {name: np.ravel(values).tolist() for name, values in fitted.items()}
            schema = _updated(schema, statistics=(*schema.statistics, statistics))
            shapes = _output_shapes(transforms[: number + 1], schema)
            changed = {name: shapes[name] for name in names}
            schema = _updated(schema, transformed={**schema.transformed, **changed})
        problems.check()
    return schema


def _updated(schema: Schema, **changes: Any) -> Schema:
    # Not model_copy, which would carry the cached fields along.
    return Schema(**{name: getattr(schema, name) for name in Schema.model_fields} | changes)


def _transformed_batches(
    transforms: Sequence[Transform], schema: Schema, train: Dataset, name: str
) -> Iterator[np.ndarray]:
    """Yield one field of the training rows after ``transforms``, without augmentation."""

    @jax.jit
    def run(x: np.ndarray) -> jax.Array:
        batch = apply_transforms(transforms, schema, {name: x}, key=None, rows=None, training=False)
        return batch[name]

    for _, values in train.chunks(name):
        yield _channels_last(schema, name, np.asarray(run(values)) if transforms else values)


def _output_shapes(transforms: Sequence[Transform], schema: Schema) -> dict[str, tuple[int, ...]]:
    def run(batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return apply_transforms(transforms, schema, batch, key=None, rows=None, training=True)

    batch = {n: jax.ShapeDtypeStruct((2, *f.shape), f.dtype) for n, f in schema.raw.items()}
    return {name: result.shape[1:] for name, result in jax.eval_shape(run, batch).items()}
