"""Reading the input of ``predict`` and ``eval``, and encoding it as the training data was."""

from singax.inference.inputs.tables import LABEL_HEADINGS
from singax.inference.inputs.values import encode_arrays
from singax.inference.inputs.whole import read_input

__all__ = ["LABEL_HEADINGS", "encode_arrays", "read_input"]
