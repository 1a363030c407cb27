"""Using a trained model: evaluation, prediction, text generation and export.

`readers` loads a folder as a `SavedModel`. `evaluation`, `prediction`, `generation` and `export`
hold functions of a `SavedModel`, and `Run` offers them to users as methods.
"""

from singax.inference.readers import read_saved_model
from singax.inference.run import Run
from singax.inference.saved_model import SavedModel

__all__ = ["Run", "SavedModel", "read_saved_model"]
