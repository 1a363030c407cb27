"""The built-in sources. Importing this package registers them."""

from singax.data.sources import (  # noqa: F401
    cifar,
    classics,
    idx,
    image_files,
    lmdb,
    numpy_files,
    pairs,
    python,
    synthetic,
    tables,
    tar,
    text,
)
