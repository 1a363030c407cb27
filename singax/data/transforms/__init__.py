"""Transforms of batches, on the device. Importing this package registers the built-in ones."""

from singax.data.transforms import geometry, occlusion, singa_moments, values
from singax.data.transforms.base import TRANSFORMS, Transform, TransformContext, register_transform
from singax.data.transforms.pipeline import apply_transforms, fit_transforms

__all__ = [
    "TRANSFORMS",
    "Transform",
    "TransformContext",
    "apply_transforms",
    "fit_transforms",
    "geometry",
    "occlusion",
    "register_transform",
    "singa_moments",
    "values",
]
