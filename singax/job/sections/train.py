"""The ``train`` section of a job. The other sections belong to the packages that they set up."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from singax.algorithms import Algorithm, BackPropagation
from singax.base.options import (
    Bytes,
    Count,
    Location,
    Name,
    Natural,
    NonNegative,
    Options,
    Positive,
)
from singax.compiler.net import Precision
from singax.data.sources.python import Unsaved


def short_for(key: str, forms: Any) -> BeforeValidator:
    """Lets a mapping be written as the value of its main key alone; ``forms`` is for editors."""

    def spelled_out(value: Any) -> Any:
        return value if value is None or isinstance(value, dict | Options) else {key: value}

    return BeforeValidator(spelled_out, json_schema_input_type=forms)


class StoredName(Options):
    name: Name
    """The array's name in the file; each ``*`` is what the ``*`` in the same place matched."""
    transpose: bool = False
    """Swap its last two axes."""


class InitFrom(Options):
    """Weights to start from, matched by name."""

    path: Location | tuple[Location, ...] | None = None
    """A run folder, a ``.safetensors``, ``.npz`` or ``.caffemodel`` file, or a checkpoint of SINGA.
    Of several, the later ones win."""
    arrays: Unsaved = None
    """Instead of a path, from Python only: arrays by name. `Job.save` writes them to a file."""
    hub: Name | None = None
    """Instead of a path, a model on huggingface.co that has a ``model.safetensors``."""
    layout: Literal["singax", "torch"] = "singax"
    """``torch`` reads weights that are ``[out, in, ...]``, with ``.`` for our ``/`` in names and
    ``weight``, ``running_mean`` and ``running_var`` for ``scale``, ``mean`` and ``var``."""
    map: Mapping[str, Annotated[StoredName, short_for("name", StoredName | str)]] = {}
    """From our names, with ``*`` for any text, to the file's. The first match counts."""
    fresh: tuple[Name, ...] = ()
    """Our names, with ``*`` for any text, that are not loaded: a new head, say."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(given is not None for given in (self.path, self.hub, self.arrays)) > 1:
            raise ValueError("give either path or hub")
        for ours, theirs in self.map.items():
            if theirs.name.count("*") > ours.count("*"):
                raise ValueError(f'"{theirs.name}" has more * than "{ours}"')
        return self

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.path,) if isinstance(self.path, Path) else self.path or ()


class EarlyStopping(Options):
    """Ends the run when the monitored validation result has stopped improving."""

    patience: Count
    """How many validations in a row may bring no improvement."""
    min_delta: NonNegative = 0.0
    """A smaller gain is no improvement."""


class TrainSection(Options):
    """How long and how the net trains. A step is one update; the intervals count steps."""

    epochs: Count | None = None
    """Passes over the training data. Give this or ``steps``."""
    steps: Count | None = None
    batch_size: Count = 64
    """Rows per update, over all devices and accumulated parts."""
    accumulate: Count = 1
    """Compute each batch in this many parts, to save memory. Batch norm sees one part at a time."""
    seed: Natural = 0
    shuffle: bool | None = None
    """Read the rows in a new order each epoch; on by default, except under ``bptt``."""
    wrap_around: bool = False
    """Fill an epoch's last batch from the next epoch, as Caffe and SINGA do, instead of dropping it."""
    algorithm: Algorithm = BackPropagation()
    init_from: Annotated[InitFrom | None, short_for("path", InitFrom | str | list[str] | None)] = (
        None
    )

    display_every: Count = 100
    """How often the training loss and metrics are logged, and checked to be finite."""
    display_first: Count | None = None
    """The first such step; each ``*_first`` defaults to its interval."""
    debug: bool = False
    """With each display, log every layer's mean absolute activation, gradient and parameter."""
    validate_every: Count | None = None
    """By default after each epoch; always at the end."""
    validate_first: Natural | None = None
    test_every: Count | None = None
    """By default only at the end."""
    test_first: Natural | None = None
    checkpoint_every: Count | None = None
    """A checkpoint is also saved at the end, at each new best and when a signal stops the run."""
    checkpoint_first: Count | None = None
    checkpoint_minutes: Positive = 10.0
    """The longest time without a checkpoint."""
    keep_checkpoints: Count = 3
    """How many of the newest stay, beside the best."""

    eval_batch_size: Count | None = None
    """By default the rows of one accumulated part. Results over a whole set do not depend on it."""
    eval_batches: Count | None = None
    """Validate and test during training on only this many batches, from all over the set."""
    monitor: Name | None = None
    """The validation result that picks the best checkpoint; by default the objective."""
    early_stopping: Annotated[
        EarlyStopping | None, short_for("patience", EarlyStopping | int | None)
    ] = None

    kernels: Literal["auto", "timed", "reference"] = "auto"
    """Choose kernels by a cost rule or by timing them, or run plain ``jax.lax`` without fusing."""
    workspace: Bytes | None = None
    """The most scratch memory that one kernel may use, such as ``64MiB``."""
    precision: Precision = "f32"
    """What the layers compute in. The weights stay float32, and ``f16`` scales the loss."""
    deterministic: bool = False
    """Make a GPU run repeat bit for bit, at some cost in speed. CPU runs always do."""
    data_on_device: Literal["auto"] | bool = "auto"
    """Keep the training set on the device; ``auto`` does on an accelerator, in a quarter of it."""
    steps_per_dispatch: Literal["auto"] | Count = "auto"
    """Steps in one call of the device; ``auto`` is 16 where that pays, and otherwise 1."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("give either epochs or steps" + (", not both" if self.steps else ""))
        if self.batch_size % self.accumulate:
            parts = f"{self.accumulate} accumulated parts"
            raise ValueError(f"the batch of {self.batch_size} does not divide into {parts}")
        if self.algorithm.continuous and (self.accumulate > 1 or self.shuffle):
            name = self.algorithm.type_name
            raise ValueError(f"{name} reads whole batches in order: no shuffle, no accumulate")
        if self.accumulate > 1 and self.steps_per_dispatch not in ("auto", 1):
            raise ValueError("steps_per_dispatch cannot be used with accumulate")
        return self

    @property
    def shuffles(self) -> bool:
        return not self.algorithm.continuous if self.shuffle is None else self.shuffle

    @property
    def rows_per_part(self) -> int:
        return self.batch_size // self.accumulate

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps or (self.epochs or 0) * steps_per_epoch


def dump(section: Options) -> dict[str, Any]:
    """A section as a job file writes it: defaults are filled in, and what is unset is left out."""
    to_dict = getattr(section, "to_dict", None)
    return _without_nulls(to_dict() if to_dict else section.model_dump(mode="json"), section)


def _without_nulls(dumped: Any, source: Any) -> Any:
    if isinstance(source, Options) and isinstance(dumped, dict):
        fields = {f.alias or name: (name, f) for name, f in type(source).model_fields.items()}
        return {
            key: _without_nulls(value, getattr(source, fields[key][0])) if key in fields else value
            for key, value in dumped.items()
            if value is not None or fields[key][1].default is not None
        }
    if isinstance(source, tuple) and isinstance(dumped, list):
        return list(map(_without_nulls, dumped, source))
    return dumped


def without_defaults(dumped: Any, source: Any) -> Any:
    """What `dump` gave for ``source``, without the keys that say what holds anyway."""
    if isinstance(source, Mapping) and isinstance(dumped, dict):
        return {key: without_defaults(value, source.get(key)) for key, value in dumped.items()}
    if isinstance(source, tuple) and isinstance(dumped, list):
        return list(map(without_defaults, dumped, source))
    if not isinstance(source, Options) or not isinstance(dumped, dict):
        return dumped
    result = dict(dumped)
    for name, field in type(source).model_fields.items():
        key, value = field.alias or name, getattr(source, name)
        # Under test, a split that is left out is not the default one.
        if value == field.default and key != "split":
            result.pop(key, None)
        elif key in result:
            result[key] = without_defaults(result[key], value)
    return result
