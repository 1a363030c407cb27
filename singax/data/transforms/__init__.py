"""Transforms: preprocessing and augmentation of batches, on the device.

A transform is a pure JAX function of one field of a batch, and runs inside the compiled step.
`fit_transforms` first lets each one compute statistics of the training rows, which the `Schema`
stores. `apply_transforms` gives each row its own random key, so the result does not depend on how
the batch is sharded.

To add a transform:

1. Subclass `Transform` in the module of its subject, and decorate it with
   ``@register_transform("name")``. Its annotated attributes are its keys in a job file, and their
   docstrings are the keys' documentation.
2. Write ``apply(x, context)``. Take randomness from ``context.keys`` or ``context.uniform``, and
   return the same shape whether or not ``context.training`` is true.
3. Write ``fit`` if it needs statistics, and ``apply_to_others`` if the labels must change with it.
   If it moves pixels, set ``geometric``, and copy labels when ``context.mask`` is true.
4. Import a new module below, which registers it. Add a test to ``tests/data/test_transforms.py``
   and an entry to ``docs/data.md``.
5. Add its type and keys to the promised surface:
   ``SINGAX_EXTEND_SURFACE=1 scripts/test tests/promises``.
"""

from singax.data.transforms import cutout_mixup, geometry, normalization
from singax.data.transforms.base import TRANSFORMS, Transform, TransformContext, register_transform
from singax.data.transforms.pipeline import apply_transforms, fit_transforms

__all__ = [
    "TRANSFORMS",
    "Transform",
    "TransformContext",
    "apply_transforms",
    "cutout_mixup",
    "fit_transforms",
    "geometry",
    "normalization",
    "register_transform",
]
