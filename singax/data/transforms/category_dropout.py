"""Teaching a net the index of unseen categories, which few training rows or none would have."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from singax.data.kinds.category import CategoryEncoder
from singax.data.kinds.fields import TableField
from singax.data.schema import Schema


def drop_categories(
    schema: Schema, batch: Mapping[str, Any], key: jax.Array, rows: jax.Array | None
) -> Mapping[str, Any]:
    """Replace a few of a training batch's categories, at random, by their column's pooled index.

    That index then learns the average over the categories. See `singax.data.augment` for ``rows``.
    """
    field = schema.encodings.get("categories")
    if not isinstance(field, TableField) or "categories" not in batch:
        return batch
    columns = [column for column in field.columns if isinstance(column, CategoryEncoder)]
    rates = np.array([column.dropout for column in columns], np.float32)
    if not rates.any():
        return batch
    indices, key = batch["categories"], jax.random.fold_in(key, zlib.crc32(b"categories"))
    numbers = jnp.arange(len(indices)) if rows is None else rows
    draws = jax.vmap(lambda row: jax.random.uniform(jax.random.fold_in(key, row), rates.shape))
    pooled = np.array([column.start for column in columns], np.int32)
    return {**batch, "categories": jnp.where(draws(numbers) < rates, pooled, indices)}
