"""The built-in sources. Importing this package registers them."""

from singax.data.sources import classics, idx, numpy_files, python, synthetic, tables

__all__ = ["classics", "idx", "numpy_files", "python", "synthetic", "tables"]
