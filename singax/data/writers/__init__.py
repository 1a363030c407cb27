"""Writers of columns, which take any number of rows a piece at a time.

Each is a context manager that yields a `Write` function. The file is replaced atomically when the
block ends, and stays as it was if the block raises.
"""

from collections.abc import Callable, Mapping
from typing import Any

Write = Callable[[Mapping[str, Any]], None]
"""Appends rows, given as columns by heading. Every call has the same headings and types."""
