"""The encoding of padded rows of ids that are given as numbers, with no tokenizer."""

from typing import Any, Literal

import numpy as np

from singax.base.errors import InputError
from singax.data.columns import refuse_rows
from singax.data.encodings.base import PADDING, Encoding, Field, match_shape


class PaddedIds(Encoding):
    """The encoding of rows of at most ``shape[0]`` whole numbers, padded with -1."""

    kind: Literal["padded_ids"] = "padded_ids"
    part: Literal["ids", "types", "mask", "labels"] = "ids"
    """What the field holds for each token: its id, its type, 1, or its label."""

    @property
    def field(self) -> Field:
        return Field(self.shape, np.dtype(np.int32), padded=True)

    def encode(self, name: str, values: Any) -> np.ndarray:
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            hint = "the model has no tokenizer, so give it arrays of token ids"
            raise InputError(f"{name} holds text, where numbers are needed", hint=hint)
        array = match_shape(name, array, self.shape)
        with np.errstate(invalid="ignore"):
            ids = array.astype(np.int32, copy=False)
        refuse_rows(array, (ids != array) | (ids < PADDING), f"{name} holds {{}}, which is no id")
        return ids
