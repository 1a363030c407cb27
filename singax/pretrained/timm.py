"""The ``config.json`` of timm, which names its classes and its preprocessing in its own way."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from singax.base.errors import InputError
from singax.base.options import Count, Natural
from singax.pretrained.preprocessing import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Deviations,
    Exported,
    ImageFamily,
    Means,
    Preprocessing,
    Side,
    check_channels,
)
from singax.pretrained.settings import JsonFile, Settings

_CONFIG = "config.json"
_NAMING_KEYS = ("label_names", "label_descriptions", "labels")


class Arguments(Settings):
    """Base class for a model's ``model_args``. One without a field is refused by name."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, None] = Field(init=False)

    in_chans: Count | None = None
    num_classes: Natural | None = None


class _PretrainedCfg(Settings):
    input_size: tuple[Count, Side, Side] = (3, 224, 224)
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] = (
        "bicubic"
    )
    crop_pct: Annotated[float, Field(ge=0.1, le=1)] = 0.875
    crop_mode: Literal["center", "squash"] = "center"
    mean: Means = IMAGENET_MEAN
    std: Deviations = IMAGENET_STD
    num_classes: Natural = 1000
    label_offset: Literal[0] | None = None
    tag: str | None = None


class TimmFamily(ImageFamily):
    """A family of timm, whose heads have the names of Transformers' wrapper classes for it."""

    buffers: ClassVar = r".*\.num_batches_tracked"

    model_args: Arguments | None = None
    pretrained_cfg: _PretrainedCfg
    num_classes: Natural | None = None
    label_names: list[str] | dict[Natural, str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_flat_file(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Older files have no ``pretrained_cfg``, and its keys at the top."""
        return {"pretrained_cfg": given, "label_names": given.get("labels")} | given

    @model_validator(mode="after")
    def _in_transformers_terms(self) -> Self:
        """Fill in the two settings by which other families name their head and their classes."""
        names = self.label_names or {}
        names = names if isinstance(names, dict) else dict(enumerate(names))
        if self.labels and names and len(names) != self.labels:
            raise ValueError(f"label_names has {len(names)} names for {self.labels} classes")
        head = self.heads["classification" if self.labels else "base"]
        return self.model_copy(update={"architectures": [head.architecture], "id2label": names})

    @property
    def labels(self) -> int:
        given = self.model_args.num_classes if self.model_args else None
        stated = (given, self.num_classes, self.pretrained_cfg.num_classes)
        return next(count for count in stated if count is not None)

    @property
    def is_for_imagenet(self) -> bool:
        """Whether the classes are ImageNet's 1,000, whose names timm keeps in its own package."""
        return self.labels == 1000 and "in1k" in (self.pretrained_cfg.tag or "")

    def preprocessing(self, files: Mapping[str, JsonFile]) -> Preprocessing:
        cfg, file = self.pretrained_cfg, files[_CONFIG]
        channels = (self.model_args.in_chans if self.model_args else None) or cfg.input_size[0]
        size = cfg.input_size[1:]
        height, width = (math.floor(side / cfg.crop_pct) for side in size)
        if cfg.crop_mode == "center" and height != width:
            cause = 'an input_size that is not square is not supported with crop_mode: "center"'
            raise InputError(cause, file.at("input_size"))
        resized = height if cfg.crop_mode == "center" else (height, width)
        steps = Preprocessing(
            size, channels, resized, cfg.interpolation, "round", cfg.mean, cfg.std
        )
        check_channels(steps, file, "mean", "std")
        return steps

    def exported(self, folder: Exported, used: Preprocessing | None) -> Exported:
        files, arrays = folder
        config = self._with_classes(files[_CONFIG], len(arrays.get("fc.bias", ())))
        if used:
            cfg = config["pretrained_cfg"]
            cfg = {key: value for key, value in cfg.items() if not key.startswith("test_")}
            config["pretrained_cfg"] = cfg | _pretrained_cfg(used)
        counters = {
            name.replace("running_var", "num_batches_tracked"): np.zeros((), np.int64)
            for name in arrays
            if name.endswith("running_var")
        }
        return files | {_CONFIG: config}, arrays | counters

    def _with_classes(self, config: dict[str, Any], count: int) -> dict[str, Any]:
        """A config with timm's keys for the classes, in place of Transformers' ``id2label``."""
        names = list(config.get("id2label", {}).values())
        stale = _NAMING_KEYS if names or count != self.labels else ()
        left_out = {"id2label", "label2id", "num_labels", *stale}
        config = {key: value for key, value in config.items() if key not in left_out}
        cfg = config.get("pretrained_cfg") or self.pretrained_cfg.model_dump(exclude_unset=True)
        cfg = {key: value for key, value in cfg.items() if key not in stale}
        classes = {"num_classes": count}
        if given := config.get("model_args"):  # Transformers fails if the count is there too.
            config["model_args"] = {key: given[key] for key in given if key != "num_classes"}
        named = {"label_names": names} if names else {}
        return {**config, **classes, **named, "pretrained_cfg": cfg | classes}


def _pretrained_cfg(steps: Preprocessing) -> dict[str, Any]:
    side = steps.resized if isinstance(steps.resized, int) else max(steps.resized)
    # timm rounds size / crop_pct down, so the share is taken of a little more than the side.
    share = 1.0 if side <= max(steps.size) else round(max(steps.size) / (side + 0.1), 6)
    return {
        "input_size": [steps.channels, *steps.size],
        "pool_size": None,
        "interpolation": steps.filter,
        "crop_pct": share,
        "crop_mode": "center" if isinstance(steps.resized, int) else "squash",
        "mean": np.broadcast_to(steps.mean, steps.channels).tolist(),
        "std": np.broadcast_to(steps.std, steps.channels).tolist(),
    }
