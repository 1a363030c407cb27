"""The built-in sources. Importing this package registers them."""

from singax.data.sources import (  # noqa: F401
    adapters,
    cifar,
    classics,
    hdf5,
    idx,
    image_files,
    lmdb,
    numpy_files,
    pairs,
    python,
    singa_stores,
    synthetic,
    tables,
    tar,
    text,
)
