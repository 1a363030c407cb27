"""The ``train`` section of a job, and the serialization of any section to plain data."""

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
from singax.pretrained.hub import ModelName


def short_for(key: str, forms: Any) -> BeforeValidator:
    """A validator that accepts a bare value as shorthand for ``{key: value}``.

    ``forms`` is the type that the JSON Schema gives for the input.
    """

    def spelled_out(value: Any) -> Any:
        return value if value is None or isinstance(value, dict | Options) else {key: value}

    return BeforeValidator(spelled_out, json_schema_input_type=forms)


class StoredName(Options):
    """Where ``init_from.map`` finds a parameter in the weights file."""

    name: Name
    """The array's name in the weights file. Each ``*`` stands for what the corresponding ``*``
    matched in the net's name.
    """
    transpose: bool = False
    """Swap the last two axes of the stored array when loading it."""


class InitFrom(Options):
    """Pretrained weights to start training from, matched to the net's parameters by name."""

    path: Location | tuple[Location, ...] | None = None
    """The weights to load: a run folder, a ``.safetensors``, ``.npz`` or ``.caffemodel`` file, or a
    SINGA checkpoint. In a list, later ones override earlier ones.
    """
    arrays: Unsaved = None
    """The weights as arrays by name, instead of a path; from Python only. `Job.save` writes them to
    a file.
    """
    hub: Name | None = None
    """A model on huggingface.co that has safetensors weights, instead of a path: ``NAME`` or
    ``NAME@REVISION``.
    """
    models: Mapping[str, ModelName] = {}
    """Where the weights of each model in ``origin.models`` are: a folder, or ``NAME@COMMIT``. They
    load first, so those of ``path`` override them.
    """
    layout: Literal["singax", "torch"] = "singax"
    """The conventions of the stored weights. ``torch`` reads ``[out, in, ...]`` weights, ``.`` for
    ``/`` in names, and ``weight``, ``running_mean`` and ``running_var`` for ``scale``, ``mean`` and
    ``var``.
    """
    reorder: bool = True
    """Under ``layout: torch``, reorder the weights that meet a flattened image, which PyTorch
    flattens with its channels first. Turn it off for weights that are in singax's order already.
    """
    map: Mapping[str, Annotated[StoredName, short_for("name", StoredName | str)]] = {}
    """Maps the net's parameter names, with ``*`` as a wildcard, to names in the weights file. The
    first match applies.
    """
    fresh: tuple[Name, ...] = ()
    """Names in the net, with ``*`` as a wildcard, that are initialized afresh instead of loaded,
    such as a new classifier head.
    """

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(given is not None for given in (self.path, self.hub, self.arrays)) > 1:
            raise ValueError("give either path or hub")
        if not self.reorder and self.layout != "torch":
            raise ValueError("reorder goes with layout: torch")
        for ours, theirs in self.map.items():
            if theirs.name.count("*") > ours.count("*"):
                raise ValueError(f'"{theirs.name}" has more * than "{ours}"')
        return self

    @property
    def paths(self) -> tuple[Path, ...]:
        """The ``path`` key as a tuple, which is empty if it is unset."""
        return (self.path,) if isinstance(self.path, Path) else self.path or ()


class EarlyStopping(Options):
    """Early stopping: ends training when the monitored validation result stops improving."""

    patience: Count
    """Stop after this many validations in a row without an improvement."""
    min_delta: NonNegative = 0.0
    """The gain in the monitored result that a validation must exceed to count as an improvement."""


class TrainSection(Options):
    """The length, batch size, precision and intervals of training.

    A step is one optimizer update, and all intervals are counted in steps.
    """

    epochs: Count | None = None
    """The number of passes over the training data. Give this or ``steps``."""
    steps: Count | None = None
    """The number of optimizer updates to train for. Give this or ``epochs``."""
    batch_size: Count = 64
    """Rows per update: the global batch size, over all devices and gradient accumulation."""
    accumulate: Count = 1
    """Gradient accumulation: compute each batch in this many micro-batches, to save memory. Batch
    norm sees one micro-batch at a time.
    """
    seed: Natural = 0
    """The random seed of the initial weights, shuffling, augmentation and dropout, and of the
    held-out rows unless ``data.seed`` is set.
    """
    shuffle: bool | None = None
    """Shuffle the training data each epoch. On by default, except under ``bptt``."""
    wrap_around: bool = False
    """Fill an epoch's last batch from the next epoch, as Caffe and SINGA do, instead of dropping it."""
    algorithm: Algorithm = BackPropagation()
    """How gradients are computed: backpropagation (``bp``), truncated BPTT (``bptt``) or
    contrastive divergence (``cd``).
    """
    init_from: Annotated[InitFrom | None, short_for("path", InitFrom | str | list[str] | None)] = (
        None
    )
    """Pretrained weights to start from, for fine-tuning: a path, or a mapping of options."""

    display_every: Count = 100
    """The steps between logs of the training loss and metrics, at which the loss is also checked to
    be finite.
    """
    display_first: Count | None = None
    """The first step at which training results are logged. By default ``display_every``."""
    debug: bool = False
    """At each training log, also log every layer's mean absolute activation, gradient and parameter."""
    validate_every: Count | None = None
    """The steps between validations; by default one epoch. The last step is always validated."""
    validate_first: Natural | None = None
    """The step of the first validation, which may be 0. By default one interval in."""
    test_every: Count | None = None
    """The steps between evaluations of the test sets. By default they are evaluated only at the end."""
    test_first: Natural | None = None
    """The step of the first evaluation of the test sets, which may be 0. By default ``test_every``."""
    checkpoint_every: Count | None = None
    """The steps between checkpoints. One is also saved at the end, at each new best and when a
    signal stops the run.
    """
    checkpoint_first: Count | None = None
    """The step of the first periodic checkpoint. By default ``checkpoint_every``."""
    checkpoint_minutes: Positive = 10.0
    """The most minutes that may pass between two checkpoints."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints are kept, in addition to the best one."""

    eval_batch_size: Count | None = None
    """The batch size of evaluation; by default ``batch_size / accumulate``. Results over a whole
    data set do not depend on it.
    """
    eval_batches: Count | None = None
    """During training, validate and test on only this many batches, spread over the whole set."""
    monitor: Name | None = None
    """The validation loss or metric that selects the best checkpoint. By default the total loss."""
    monitor_mode: Literal["max", "min"] | None = None
    """Whether the highest or the lowest ``monitor`` is the best. By default the metric's class says."""
    early_stopping: Annotated[
        EarlyStopping | None, short_for("patience", EarlyStopping | int | None)
    ] = None
    """Stop when ``monitor`` no longer improves: the patience in validations, or
    ``{patience, min_delta}``.
    """

    kernels: Literal["auto", "timed", "reference"] = "auto"
    """How kernels are selected: by a cost model (``auto``) or by timing them (``timed``).
    ``reference`` runs plain JAX, with no layers fused.
    """
    workspace: Bytes | None = None
    """The most scratch memory that one kernel may use, such as ``64MiB``."""
    precision: Precision = "f32"
    """The dtype that layers compute in. ``bf16`` and ``f16`` are mixed precision: the weights stay
    float32, and ``f16`` adds loss scaling.
    """
    deterministic: bool = False
    """Make a GPU run reproducible bit for bit, at some cost in speed. CPU runs always are."""
    data_on_device: Literal["auto"] | bool = "auto"
    """Keep the whole training set in device memory. ``auto`` does so on an accelerator, if the set
    takes under a quarter of its memory and under 8 GiB.
    """
    steps_per_dispatch: Literal["auto"] | Count = "auto"
    """The training steps run in one call to the device. ``auto`` is 16 where that is faster, and
    otherwise 1.
    """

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
        """Whether the training data is shuffled, with the algorithm's default applied."""
        return not self.algorithm.continuous if self.shuffle is None else self.shuffle

    @property
    def rows_per_part(self) -> int:
        """The size of one micro-batch of gradient accumulation."""
        return self.batch_size // self.accumulate

    def total_steps(self, steps_per_epoch: int) -> int:
        """The length of training in steps, whether it was given as ``steps`` or as ``epochs``."""
        return self.steps or (self.epochs or 0) * steps_per_epoch


def dump(section: Options) -> dict[str, Any]:
    """Serialize a job's section to plain data, with defaults filled in and unset keys left out."""
    to_dict = getattr(section, "to_dict", None)
    return _without_nulls(to_dict() if to_dict else section.model_dump(mode="json"), section)


def _without_nulls(dumped: Any, source: Any) -> Any:
    """Drop from the dump of ``source`` the keys that are None and default to None, recursively."""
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
    """Drop the keys that have their default values from ``dumped``, the `dump` of ``source``."""
    if isinstance(source, Mapping) and isinstance(dumped, dict):
        return {key: without_defaults(value, source.get(key)) for key, value in dumped.items()}
    if isinstance(source, tuple) and isinstance(dumped, list):
        return list(map(without_defaults, dumped, source))
    if not isinstance(source, Options) or not isinstance(dumped, dict):
        return dumped
    result = dict(dumped)
    for name, field in type(source).model_fields.items():
        key, value = field.alias or name, getattr(source, name)
        # `split` stays, because under `data.test` leaving it out does not mean its default.
        if value == field.default and key != "split":
            result.pop(key, None)
        elif key in result:
            result[key] = without_defaults(result[key], value)
    return result
