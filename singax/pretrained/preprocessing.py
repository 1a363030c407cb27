"""An image model's own preprocessing, as the keys of singax's image sources and transforms."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BeforeValidator, Field, model_validator

from singax.base.errors import InputError
from singax.base.notices import note
from singax.base.options import Count, Positive
from singax.pretrained.family import Entry, Family
from singax.pretrained.settings import JsonFile, Settings

PROCESSOR = "preprocessor_config.json"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_VIT = {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5}
_CROPPING = {"resample": 3, "do_center_crop": True, "crop_size": 224}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": _VIT,
    "DeiT": {**_VIT, **_CROPPING, "size": 256},
    "Bit": {
        **_CROPPING,
        "size": 224,
        "default_to_square": False,
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    },
}
"""What each of Transformers' image processors takes for a key that its file leaves out."""

Side = Annotated[Count, Field(le=16384)]
Sides = Annotated[
    tuple[Side, Side], BeforeValidator(lambda one: (one, one) if isinstance(one, int) else one)
]
"""A height and a width, or one number for both."""
_LISTED = BeforeValidator(lambda one: [one] if isinstance(one, int | float) else one)
Means = Annotated[tuple[float, ...], _LISTED]
Deviations = Annotated[tuple[Positive, ...], _LISTED]
Exported = tuple[dict[str, dict[str, Any]], dict[str, np.ndarray]]
"""The content of each JSON file of a model's folder, and its stored arrays."""


@dataclass(frozen=True)
class Preprocessing:
    """How an image file becomes a model's input: resized, cropped to ``size`` and normalised.

    Attributes:
        resized: The length of the shorter side before the crop, or else the height and width.
        centre: How an odd margin of the crop is halved: ``floor`` or ``round``.
        mean: For each channel, in units where white is 1.
    """

    size: tuple[int, int]
    channels: int
    resized: int | tuple[int, int]
    filter: str
    centre: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def at(self, size: int | tuple[int, int] | None) -> Self:
        """The same steps for another size, with a crop of the same share of the image."""
        if size is None:
            return self
        height, width = (size, size) if isinstance(size, int) else size
        zoom = height / self.size[0], width / self.size[1]
        if isinstance(self.resized, int):
            return replace(self, size=(height, width), resized=round(self.resized * max(zoom)))
        resized = round(self.resized[0] * zoom[0]), round(self.resized[1] * zoom[1])
        return replace(self, size=(height, width), resized=resized)

    def source(self, size: int | tuple[int, int] | None = None) -> Entry:
        """The keys of an image source, for the model's own size or for another."""
        own = self.at(size)
        return {"size": list(own.size), "channels": own.channels, "resize": own._resize()}

    def transform(self) -> Entry:
        """The transform that follows `source`."""
        return {"type": "normalise", "mean": list(self.mean), "std": list(self.std)}

    def normalises_by(self, mean: ArrayLike, std: ArrayLike) -> bool:
        """Whether these are its own mean and deviation."""
        pairs = zip((mean, std), (self.mean, self.std), strict=True)
        return all(np.size(a) in (1, self.channels) and np.allclose(a, b) for a, b in pairs)

    def declared(self) -> Entry:
        """The source of a converted model, which takes ``pixel_values`` as Transformers does."""
        source: Entry = {
            "type": "declared",
            "fields": {"pixel_values": [self.channels, *self.size]},
        }
        images = {"resize": self._resize(), "mean": list(self.mean), "std": list(self.std)}
        return source | ({"images": images} if self.channels in (1, 3) else {})

    def _resize(self) -> Entry:
        to = self.resized
        size: Entry = {"shorter": to} if isinstance(to, int) else {"stretch": list(to)}
        return size | {"filter": self.filter, "centre": self.centre}


class ImageFamily(Family):
    """A family whose body reads ``pixel_values``, with the channels last and of any size."""

    @abstractmethod
    def preprocessing(self, files: Mapping[str, JsonFile]) -> Preprocessing:
        """Read the model's preprocessing from its JSON files."""

    @abstractmethod
    def exported(self, folder: Exported, used: Preprocessing | None) -> Exported:
        """Complete the folder of an exported model.

        Args:
            used: The run's preprocessing, if it is not the model's own.
        """


class _Extent(Settings):
    """One of an image processor's sizes."""

    height: Side | None = None
    width: Side | None = None
    shortest_edge: Side | None = None
    longest_edge: None = None
    max_height: None = None
    max_width: None = None

    @model_validator(mode="before")
    @classmethod
    def _as_mapping(cls, given: Any) -> Any:
        if isinstance(given, list) and len(given) == 2:
            return {"height": given[0], "width": given[1]}
        return {"height": given, "width": given} if isinstance(given, int) else given

    @property
    def sides(self) -> tuple[int, int] | None:
        return (self.height, self.width) if self.height and self.width else None


class _Processor(Settings):
    """The settings of ``preprocessor_config.json``."""

    do_resize: Literal[True] = True
    size: _Extent
    resample: Literal[0, 1, 2, 3, 4, 5]
    do_center_crop: bool = False
    crop_size: _Extent | None = None
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: Means
    image_std: Deviations
    do_pad: Literal[False] = False

    @model_validator(mode="after")
    def _gives_one_size(self) -> Self:
        if not (self.size.shortest_edge or self.size.sides):
            raise ValueError("size needs a height and a width, or a shortest_edge")
        if self.do_center_crop and not (self.crop_size and self.crop_size.sides):
            raise ValueError("crop_size needs a height and a width")
        if self.size.shortest_edge and not self.do_center_crop:
            raise ValueError("do_center_crop: false is not supported with a shortest_edge")
        return self

    def steps(self, channels: int) -> Preprocessing:
        resized = self.size.shortest_edge or self.size.sides
        size = (self.crop_size if self.crop_size and self.do_center_crop else self.size).sides
        assert resized
        assert size
        white = 255 * self.rescale_factor if self.do_rescale else 255
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else ((0,), (1,))
        mean, std = (tuple(value / white for value in values) for values in (mean, std))
        return Preprocessing(size, channels, resized, _FILTERS[self.resample], "floor", mean, std)


class ProcessorFamily(ImageFamily):
    """An image family of Transformers, whose preprocessing is in ``preprocessor_config.json``.

    Attributes:
        processor: The image processor's name, where that file does not give it.
        usual_colours: The mean and deviation that are assumed for a model without that file.
    """

    files: ClassVar = (PROCESSOR,)
    processor: ClassVar[str]
    usual_colours: ClassVar[tuple[tuple[float, ...], tuple[float, ...]]]

    image_size: Sides = (224, 224)
    num_channels: Count = 3

    def preprocessing(self, files: Mapping[str, JsonFile]) -> Preprocessing:
        size, channels = self.image_size, self.num_channels
        if not (file := files.get(PROCESSOR)):
            mean, std = self.usual_colours if channels == 3 else ((0.5,), (0.5,))
            note(
                f"the model has no {PROCESSOR}, so image files are stretched to {list(size)} "
                f"and normalised by the mean {list(mean)} and the deviation {list(std)}"
            )
            return Preprocessing(size, channels, size, "bilinear", "floor", mean, std)
        stated = {key: value for key, value in file.mapping.items() if value is not None}
        given = _DEFAULTS[self._processor_name(file)] | stated
        if isinstance(given["size"], int) and not given.get("default_to_square", True):
            given["size"] = {"shortest_edge": given["size"]}
        found = file.parse(_Processor, given).steps(channels)
        check_channels(found, file, "image_mean", "image_std")
        return found

    def _processor_name(self, file: JsonFile) -> str:
        for key in ("image_processor_type", "feature_extractor_type"):
            if kind := file.mapping.get(key):
                name = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(kind))
                if name not in _DEFAULTS:
                    hint = f"supported: {', '.join(f'{each}ImageProcessor' for each in _DEFAULTS)}"
                    raise InputError(f'{key}: "{kind}" is not supported', file.at(key), hint=hint)
                return name
        return self.processor

    def exported(self, folder: Exported, used: Preprocessing | None) -> Exported:
        files, arrays = folder
        return (files | {PROCESSOR: _processor_file(used)} if used else files), arrays


def _processor_file(steps: Preprocessing) -> dict[str, Any]:
    def extent(size: int | tuple[int, int]) -> dict[str, int]:
        if isinstance(size, int):
            return {"shortest_edge": size}
        return {"height": size[0], "width": size[1]}

    crops = steps.resized != steps.size
    return {
        "image_processor_type": "BitImageProcessor" if crops else "ViTImageProcessor",
        "size": extent(steps.resized),
        "resample": _FILTERS.index(steps.filter),
        **({"do_center_crop": True, "crop_size": extent(steps.size)} if crops else {}),
        "do_convert_rgb": steps.channels == 3,
        "image_mean": np.broadcast_to(steps.mean, steps.channels).tolist(),
        "image_std": np.broadcast_to(steps.std, steps.channels).tolist(),
    }


def check_channels(steps: Preprocessing, file: JsonFile, mean_key: str, std_key: str) -> None:
    """Refuse a mean or a deviation that is for another number of channels than the model has."""
    for key, values in ((mean_key, steps.mean), (std_key, steps.std)):
        if len(values) not in (1, steps.channels):
            cause = f"{key} has {len(values)} numbers, and the model has {steps.channels} channels"
            raise InputError(cause, file.at(key))
