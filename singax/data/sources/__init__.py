"""Data sources: the values of ``type`` under ``data.train``, ``validation`` and ``test``.

A source is a class whose attributes are its keys in a job file. For each split, `open_data` calls
``read`` for the raw rows, holds rows out, calls ``arrange``, and then calls ``fit`` on the training
rows to choose each field's encoding. Parsers of file formats belong in `singax.data.readers`.

To add a source:

1. Subclass `Source` in the module of its subject, and decorate it with
   ``@register_source("name")``. Give each key a docstring, and paths the type ``Location``.
2. Write ``read``. Return a dict of arrays by field, or `Rows` so that errors can give each row's
   file and line. To stream, return a `LazyColumn` in place of an array.
3. Write ``fit`` only if the default encodings (numbers, and classes for text) do not suit, and list
   in ``shared`` the keys that the validation and test splits must inherit.
4. Import a new module below, which registers it. Import a heavy or optional library inside
   ``read``, with ``import_extra``. Add a test to ``tests/data/sources/`` and an entry to
   ``docs/data.md``.
5. Add its type and keys to the promised surface:
   ``SINGAX_EXTEND_SURFACE=1 scripts/test tests/promises``.
"""

from singax.data.sources import (  # noqa: F401
    adapters,
    array_files,
    cifar,
    image_folder,
    image_list,
    lmdb,
    mnist,
    python,
    singa_stores,
    synthetic,
    tables,
    tar,
    text,
)
