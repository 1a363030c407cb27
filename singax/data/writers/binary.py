"""Writing columns with their types: as Parquet, or as the arrays of an ``.npz`` file."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from singax.base.files import replacing, writing
from singax.data.table import is_text
from singax.data.writers import Write
from singax.data.writers.delimited import arrow_strings


@contextmanager
def parquet_writer(path: Path) -> Iterator[Write]:
    """Write a Parquet file with a row group for each call. A column is a NumPy or an Arrow array."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with (
        writing(path),
        replacing(path) as scratch,
        scratch.open("wb") as file,
        ExitStack() as stack,
    ):
        writer = None

        def write(columns: Mapping[str, Any]) -> None:
            nonlocal writer
            table = pa.table({heading: _arrow(column) for heading, column in columns.items()})
            with writing(path):
                writer = writer or stack.enter_context(pq.ParquetWriter(file, table.schema))
                writer.write_table(table)

        yield write


def _arrow(column: Any) -> Any:
    return arrow_strings(column) if isinstance(column, np.ndarray) and is_text(column) else column


@contextmanager
def npz_writer(path: Path) -> Iterator[Write]:
    """Write an ``.npz`` file. Its arrays follow each other, so each waits in a temporary file."""
    with writing(path), replacing(path) as scratch, ExitStack() as stack:
        arrays: dict[str, tuple[dict[str, Any], IO[bytes]]] = {}

        def write(columns: Mapping[str, np.ndarray]) -> None:
            for name, rows in columns.items():
                if name not in arrays:
                    header = np.lib.format.header_data_from_array_1_0(rows[:0])
                    file = stack.enter_context(tempfile.TemporaryFile(dir=scratch.parent))
                    arrays[name] = header, file
                header, spool = arrays[name]
                header["shape"] = (header["shape"][0] + len(rows), *rows.shape[1:])
                with writing(path):
                    spool.write(rows.tobytes())

        yield write
        with zipfile.ZipFile(scratch, "w") as archive:
            for name, (header, spool) in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member, spool:
                    np.lib.format.write_array_header_1_0(member, header)
                    spool.seek(0)
                    shutil.copyfileobj(spool, member)
