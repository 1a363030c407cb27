"""A trained model in memory, whichever kind of folder it was read from."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from singax.base.errors import InputError
from singax.base.files import InputFile, create_parent
from singax.compiler import Net
from singax.compiler.batch_checks import refuse_layer_names
from singax.data import DataSection, Dataset, Schema
from singax.data.encodings.base import Numbers
from singax.data.input_files import input_files
from singax.data.precision import rounded_means
from singax.data.sources.base import Source
from singax.data.transforms.normalization import Mean, Normalise, Scale
from singax.graph.node import edge, producer
from singax.job import Job
from singax.layers import Indices
from singax.layers.layer import Arrays, Phase
from singax.prepare.heads import Calibration, Head, Supervised, head_of, supervised_output
from singax.prepare.heads.settings import stated_calibration
from singax.runs.outputs import check_safe_output
from singax.training.evaluation import Evaluator, Window

if TYPE_CHECKING:
    from singax.pretrained.model import Model

log = logging.getLogger("singax")

_MAX_CHANNELS_LISTED = 8


@dataclass(frozen=True)
class TrainingData:
    """The data sets that a run was trained with, kept to notice when their files change.

    Attributes:
        section: The job's ``data`` section at the time, without later overrides.
        fingerprints: A digest of each data set's content, by the set's name.
    """

    section: DataSection
    fingerprints: Mapping[str, str]


class OutputSet(NamedTuple):
    """Some outputs of a net, with all that a prediction needs to know of them.

    Attributes:
        names: The layers.
        heads: What each one predicts.
        fields: The data fields that they read.
        indices: The valid range of those that are read as labels or tokens.
    """

    names: tuple[str, ...]
    heads: dict[str, Head]
    fields: tuple[str, ...]
    indices: list[tuple[str, Indices]]


@dataclass(frozen=True, eq=False, repr=False)
class SavedModel:
    """A net with its trained weights and preprocessing, ready to run on this process's devices.

    Attributes:
        path: The folder that it was read from, or that folder's URL.
        job: The stored job, with the user's overrides.
        schema: The encodings and statistics that were fitted on the training data.
        params: The parameters by name; their EMA, if training kept one.
        state: Non-trainable arrays by name, such as batch norm's running statistics.
        step: The training step of the weights; 0 for a converted model.
        checkpoint: Which weights these are: ``best``, ``last``, ``chosen`` or ``converted``.
        evaluator: Runs the net over a data set in batches, and keeps the compiled programs.
        training_data: None for a model that was trained elsewhere.
        calibration: The job's ``predict`` section for these weights. The ``evaluator`` scales the
            logits by it, and each `head` has its threshold.
        programs: What other modules have compiled for this net and keep with it, by name.
    """

    path: Path | str
    job: Job
    schema: Schema
    net: Net
    params: Arrays
    state: Arrays
    step: int
    checkpoint: str
    evaluator: Evaluator
    training_data: TrainingData | None
    calibration: Calibration = field(default_factory=Calibration)
    programs: dict[str, Any] = field(default_factory=dict)
    _output_sets: dict[tuple[str, ...] | None, OutputSet] = field(default_factory=dict)

    @property
    def weights(self) -> tuple[Arrays, Arrays]:
        """The pair ``(params, state)`` that `Net.apply` takes."""
        return self.params, self.state

    @cached_property
    def pretrained(self) -> "Model | None":
        """The pretrained model that the net was made from, if there is exactly one."""
        if not self.job.origin or len(self.job.origin.models) != 1:
            return None
        from singax.pretrained.model import Model

        (origin,) = self.job.origin.models.values()
        return Model.from_texts(origin.files, origin.head)

    @cached_property
    def supervised(self) -> Supervised | None:
        """The output that the usual metrics and the calibration are about, if there is one."""
        return supervised_output(self.net, self.schema)

    @property
    def stated_calibration(self) -> dict[str, Any]:
        """The calibration and the threshold as plain data; empty if the job asks for neither."""
        if self.calibration == Calibration():
            return {}
        return stated_calibration(self.supervised, self.calibration)

    def is_calibrated(self, name: str) -> bool:
        """Whether the job's ``predict`` section has settings, and they apply to an output."""
        if self.calibration == Calibration() or self.supervised is None:
            return False
        return self.net.phases["test"].resolve(name) in self.supervised.edges

    def head(self, name: str) -> Head:
        """What an output predicts, with its threshold."""
        head = head_of(self.net, name)
        return replace(head, calibration=self.calibration) if self.is_calibrated(name) else head

    def metrics(self, dataset: Dataset, phase: Phase) -> dict[str, float]:
        """The value of each of a phase's losses and metrics over a whole data set."""
        return self.evaluator.metrics(self.weights, dataset, phase)

    def outputs(
        self, dataset: Dataset, layers: tuple[str, ...], window: Window | None = None
    ) -> dict[str, np.ndarray]:
        """The test-phase outputs of ``layers``, each of shape ``[len(dataset), ...]``."""
        return self.evaluator.outputs(self.weights, dataset, layers, window)

    def prepare_output(self, path: Path, data: Any = None) -> None:
        """Refuse an output onto a file of this model or of new ``data``; else create its folder."""
        others = self._data_files(path, data)
        check_safe_output(path, [self.job], folders=[self.path], others=others)
        create_parent(path)

    def _data_files(self, output: Path, data: Any) -> Iterator[InputFile]:
        if isinstance(data, str | os.PathLike):
            data = Path(data)
        if isinstance(data, Path | Source):
            yield from ((file, "also the input") for file in input_files(data, output))
        if self.training_data:  # an override may have taken it out of the job
            files = input_files(self.training_data.section, output)
            yield from ((file, "data that the run was trained with") for file in files)

    def check_keys(self, data: Any) -> None:
        """Refuse a dictionary of fields that gives a layer's output; a table may have any columns."""
        if not isinstance(data, dict) or not (spare := data.keys() - {*self.net.fields, "x", "y"}):
            return
        main = self.schema.input_name
        if not self.schema.encodings[main].headings or np.ndim(data.get(main, 0)) > 1:
            refuse_layer_names(self.net.phases["test"], spare)

    def output_set(self, layers: Sequence[str] | None) -> OutputSet:
        """Describe ``layers``, or else the predictions. It takes the compiler's passes only once."""
        key = ((layers,) if isinstance(layers, str) else tuple(layers)) if layers else None
        if key not in self._output_sets:
            names = self.output_names(key)
            fields = self.net.optimized_graph("test", names).fields
            heads = {name: self.head(name) for name in names}
            indices = [pair for pair in self.net.index_fields("test") if pair[0] in fields]
            for name, head in heads.items():
                self._warn_of_scaled_target(name, head)
            for name in fields:
                self._warn_of_rounded_input(name)
            self._output_sets[key] = OutputSet(names, heads, fields, indices)
        return self._output_sets[key]

    def _warn_of_rounded_input(self, name: str) -> None:
        if size := max(rounded_means(self.schema, name, self.job.data.transforms), default=0):
            log.warning(
                "this model rounds values of %s near %.3g to steps of %s, as it did in training\n"
                "  hint: a new run of the same job keeps their differences",
                name,
                size,
                f"{np.spacing(np.float32(size)):,.6g}",
            )

    def _warn_of_scaled_target(self, name: str, head: Head) -> None:
        """Warn of an estimate that stays in the units that a transform gave its target."""
        target, transforms = head.target, self.job.data.transforms
        if head.kind != "values" or target is None or target == self.schema.input_name:
            return
        scalings = [
            (transform, fitted)
            for transform, fitted in zip(transforms, self.schema.statistics, strict=False)
            if isinstance(transform, Scale | Mean | Normalise)
            and target in transform.targets(self.schema)
        ]
        if not scalings:
            return
        (first, fitted), encoding = scalings[0], self.schema.encodings[target]
        hint = "scale the label yourself, or train on a table with `standardise: [x, y]`"
        if len(scalings) == 1 and isinstance(first, Normalise) and isinstance(encoding, Numbers):
            hint = _how_to_undo(first, fitted, encoding) or hint
        message = '"%s" estimates %s after `%s`, and not in its original units\n  hint: %s'
        log.warning(message, name, target, first.type_name, hint)

    def output_names(self, layers: Sequence[str] | None = None) -> tuple[str, ...]:
        """The layers to predict with: ``layers`` without repeats, or else the net's predictions.

        Raises:
            InputError: There are none, or one is a loss or a metric.
        """
        if layers is None:
            layers = [name for name in self.net.predictions() if not self._is_scalar(name)]
        names = tuple(dict.fromkeys([layers] if isinstance(layers, str) else layers))
        if not names:
            raise InputError("the net has no layer to predict with in the test phase")
        graph, metrics = self.net.phases["test"], self.net.metrics("test")
        for name in names:
            if graph.resolve(name) in metrics:
                raise InputError(f'"{name}" is a loss or metric, which has no value for each row')
            if self._is_scalar(name):
                raise InputError(f'"{name}" is one number for a batch, not a value for each row')
        return names

    def _is_scalar(self, name: str) -> bool:
        """Whether an output has no batch axis, as a penalty for ``mean_loss`` may not."""
        resolved = self.net.phases["test"].resolve(name)
        signature = self.net.signatures["test"].get(producer(resolved))
        outputs = signature.outputs if signature else ()
        return any(
            edge(producer(resolved), i) == resolved and not y.ndim for i, y in enumerate(outputs)
        )


def _how_to_undo(
    normalise: Normalise, fitted: Mapping[str, tuple[float, ...]], encoding: Numbers
) -> str | None:
    """The arithmetic that restores a normalised array, if it has few enough channels to list."""
    std = np.squeeze(normalise.std or fitted["std"])
    mean = np.squeeze(np.add(normalise.mean or fitted["mean"], encoding.offset or 0))
    if max(std.size, mean.size) > _MAX_CHANNELS_LISTED:
        return None
    return f"multiply by {std.tolist()} and add {mean.tolist()}, in float64"
