"""Fitting a list of transforms on the training rows, and applying the list to a batch."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from singax.base.errors import InputError, Problems
from singax.data.dataset import Dataset
from singax.data.schema import PerPixel, Schema, batch_specs, is_channels_first
from singax.data.transforms.base import Transform, TransformContext, followers
from singax.data.transforms.geometry import suits_any_size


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
        moved = followers(transform, schema)
        _check_sizes(transform, schema, result)
        for name in dict.fromkeys((*transform.targets(schema), *moved)):
            if name not in result:
                continue
            purpose = f"{number}/{schema.input_name if name in moved else name}"
            numbers = jnp.arange(result[name].shape[0]) if rows is None else rows
            context = TransformContext(
                training, _row_keys(key, purpose, numbers), statistics, schema
            )
            with jax.named_scope(transform.type_name):
                result[name] = _transformed(transform, name, result[name], context)
                if name not in moved:
                    result |= transform.apply_to_others(result, context)
    return result


def _transformed(transform: Transform, name: str, values: Any, context: TransformContext) -> Any:
    """Apply a transform to one field, in the layout and type that the transform needs."""
    schema = context.schema
    field = (schema.per_pixel or {}).get(name) if transform.geometric else None
    whole = field and field.dtype == "int32"
    x = _channels_last(schema, name, jnp.asarray(values, None if whole else jnp.float32))
    if field:
        planes = x[..., None] if x.ndim == 3 else x
        # Transforms pad with 0, so the label that should fill the padding stands in for it.
        fill = field.fill if planes.shape[-1] == 1 else 0
        planes = transform.apply(planes - fill, replace(context, mask=field.role == "mask")) + fill
        x = planes[..., 0] if x.ndim == 3 else planes
    else:
        x = transform.apply(x, context)
    return x.transpose(0, 3, 1, 2) if x.ndim == 4 and is_channels_first(schema, name) else x


def _check_sizes(transform: Transform, schema: Schema, batch: Mapping[str, Any]) -> None:
    """Refuse to crop or warp an image and a mask of two sizes, which would put them out of line."""
    names = [name for name in (schema.input_name, *followers(transform, schema)) if name in batch]
    if (
        len(names) < 2
        or suits_any_size(transform)
        or (transform.fields and transform.geometric == "fixed")
    ):
        return
    sizes = {name: list(_channels_last(schema, name, batch[name]).shape[1:3]) for name in names}
    for name in names:
        if sizes[name] != sizes[names[0]]:
            raise InputError(
                f"{name} is {sizes[name]} and {names[0]} is {sizes[names[0]]}, "
                "so they cannot be moved together",
                hint=f"resize them to one size first, or give data `roles: {{{name}: values}}`",
            )


def _channels_last(schema: Schema, name: str, x: Any) -> Any:
    """Transpose an imported net's images to channels-last, the layout of every transform.

    XLA cancels the transposes between two transforms.
    """
    return x.transpose(0, 2, 3, 1) if x.ndim == 4 and is_channels_first(schema, name) else x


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
            schema = _updated(schema, transformed=_output_shapes(transforms[: number + 1], schema))
        problems.check()
    return schema


def with_per_pixel(
    transforms: Sequence[Transform], schema: Schema, fields: Mapping[str, PerPixel]
) -> Schema:
    """A fitted schema with other per-pixel fields, and the shapes that follow from them."""
    if fields == schema.per_pixel:
        return schema
    schema = _updated(schema, per_pixel=fields)
    return _updated(schema, transformed=_output_shapes(transforms, schema) if transforms else {})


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
    """The row shape of each field that the transforms act on."""

    def run(training: bool) -> dict[str, jax.ShapeDtypeStruct]:
        apply = partial(
            apply_transforms, transforms, schema, key=None, rows=None, training=training
        )
        return jax.eval_shape(apply, batch_specs(schema.raw, 2))

    results = run(training=True)
    if schema.per_pixel:  # In training, mixup gives a mask an axis of classes.
        results = run(training=False)
    names = (name for t in transforms for name in (*t.targets(schema), *followers(t, schema)))
    return {name: results[name].shape[1:] for name in names}
