"""The built-in sources. Importing this package registers them."""

from singax.data.sources import (  # noqa: F401
    adapters,
    cifar,
    hdf5,
    idx,
    image_files,
    lmdb,
    mnist,
    numpy_files,
    pairs,
    python,
    singa_stores,
    synthetic,
    tables,
    tar,
    text,
)
