"""A trained run, loaded from its folder."""

import importlib
import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.base.files import writing
from singax.compiler.runtime import managed_runtime
from singax.data import (
    Dataset,
    Holdout,
    Schema,
    baseline,
    open_split,
    write_csv,
)
from singax.data.encodings.vocabulary import UNKNOWN
from singax.inference.converted import is_converted, open_converted
from singax.inference.export import EXPORT_SUFFIXES, export_run
from singax.inference.generation import sample_tokens
from singax.inference.inputs import read_input
from singax.inference.predictions import prediction_table
from singax.inference.readout import Readout, main_readout, readout, table_layers
from singax.inference.stored_job import device_for_use, job_for_use
from singax.job import Job
from singax.job.build import check_indices, field_specs
from singax.job.load import Overrides
from singax.job.sections.cluster import ClusterSection
from singax.layers.layer import Phase
from singax.prepare.devices import for_inference
from singax.runs.changes import check_same_model
from singax.runs.folder import RunFolder
from singax.runs.remote import url
from singax.runs.weights import Which, choose_checkpoint, write_npz
from singax.training.evaluation import Evaluator
from singax.training.summary import Summary

log = logging.getLogger("singax")

PathLike = str | os.PathLike[str]
Results = dict[str, dict[str, float]]
Sets = dict[str, tuple[Dataset, Phase]]


class Run:
    """The model of a run folder, or a converted one. It needs no other file, and no training data.

    It runs on one device, or on the ``cluster.mesh`` of the overrides, whatever it was trained on.
    Wherever it takes data, that is a file or folder, a source, an array, or a dictionary of arrays.

    Attributes:
        path: The run folder, or its URL.
        job: The stored job.
        schema: What was fitted on the training data.
        net: Its pure functions, which take ``params`` and ``state``.
        step: The step of the checkpoint that was loaded.
        checkpoint: Which one that is: ``best``, ``last``, ``chosen``, or ``converted``.
        summary: How training ended, if `singax.train` returned this run.
    """

    def __init__(
        self,
        path: PathLike,
        checkpoint: Which = None,
        overrides: Overrides = (),
        *,
        job: Job | None = None,
        summary: Summary | None = None,
    ) -> None:
        folder, model = RunFolder(path), None
        self.path = folder.location if url(path) else folder.path
        self.summary = summary
        if not folder.exists and is_converted(folder.path):
            if checkpoint is not None:
                raise InputError(f"{folder} is a converted model, which has no checkpoints")
            self.job = trained = job_for_use(folder.job_file, overrides)
            model = open_converted(folder.path, self.job)
            self.schema, self._fingerprints = model.schema, None
        else:
            trained = folder.trained_job(manifest := folder.manifest())
            self.schema, self._fingerprints = (
                Schema.from_json(manifest.schema),
                manifest.fingerprints,
            )
            stored = folder.job_file if folder.job_file.exists() else trained
            self.job = job or job_for_use(stored, overrides)  # only a job in memory has its arrays
            check_same_model(trained, self.job, folder)
        self._trained_data, train = trained.data, self.job.train
        cluster = (
            ClusterSection(device=device_for_use(job.cluster.device)) if job else self.job.cluster
        )
        rows = train.eval_batch_size or train.rows_per_part
        self.net, placement = for_inference(self.job, field_specs(self.schema, rows), cluster)
        if model:
            weights, self.checkpoint, self.step = model.weights(self.net), "converted", 0
        else:
            loaded, self.checkpoint = choose_checkpoint(folder, checkpoint)
            weights, self.step = loaded.weights(), loaded.progress.step
        self.params, self.state = placement.put(weights)
        self._evaluator = Evaluator(self.net, self.job.data, self.schema, placement, rows)

    def __repr__(self) -> str:
        return f"<Run {self.path}: the {self.checkpoint} checkpoint, step {self.step}>"

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return str(importlib.import_module("singax.report").glance(self.path))

    @managed_runtime()
    def evaluate(self, data: Any = None, *, split: str | None = None) -> Results:
        """The results by data set: of the job's test sets, of one ``split``, or of other ``data``."""
        return self._metrics(self._datasets(data, split))

    def baselines(self, data: Any = None, *, split: str | None = None) -> Results:
        """What the training set's majority class, or its mean, scores on the same data."""
        return self._baselines(self._datasets(data, split))

    @managed_runtime()
    def _compared(self, data: Any, split: str | None) -> tuple[Results, Results]:
        """`evaluate` and `baselines`, with the data opened once."""
        sets = self._datasets(data, split)
        return self._metrics(sets), self._baselines(sets)

    def _metrics(self, sets: Sets) -> Results:
        return {
            name: self._evaluator.metrics((self.params, self.state), dataset, phase)
            for name, (dataset, phase) in sets.items()
        }

    def _baselines(self, sets: Sets) -> Results:
        main = main_readout(self.net)
        ignore = getattr(main.judge.layer, "ignore", None) if main.judge else None
        return {
            name: baseline(dataset, self.schema, main.target, main.kind, ignore=ignore)
            for name, (dataset, _) in sets.items()
            if main.target in dataset.encodings and main.target
        }

    @managed_runtime()
    def predict(self, data: Any, layers: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """Outputs by layer name, with a row for each input row.

        By default they are the layers that the losses judge (so logits, for a classifier) and
        those that nothing reads. An estimate of a standardised target is in the original units.
        """
        outputs, _ = self._outputs(data, layers or self.net.predictions())
        for name, output in outputs.items():
            meaning = readout(self.net, name)
            if meaning.kind == "values" and meaning.target:
                restored = self.schema.restore(meaning.target, output.reshape(len(output), -1))
                if restored.dtype.kind == "f" and restored.size == output.size:
                    outputs[name] = restored.reshape(output.shape).astype(np.float32)
        return outputs

    @managed_runtime()
    def predict_table(
        self, data: Any, layers: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Columns by heading: the ID, then the class (as text, if it was) and the probabilities,
        or the value. Layers that are asked for by name give their plain values.
        """
        outputs, dataset = self._outputs(data, layers or table_layers(self.net))
        meanings = {name: readout(self.net, name) for name in outputs}
        if layers:
            meanings = {k: m if m.kind == "values" else Readout() for k, m in meanings.items()}
        shown = {name: meanings[name].apply(output) for name, output in outputs.items()}
        kinds = {name: (meaning.kind, meaning.target) for name, meaning in meanings.items()}
        return prediction_table(shown, kinds, self.schema, dataset)

    def predict_to_file(
        self, data: Any, output: PathLike, layers: Sequence[str] | None = None
    ) -> int:
        """Write `predict_table` to a ``.csv`` or `predict` to an ``.npz``; returns the row count."""
        path = _output_path(output, (".csv", ".npz"))
        if (
            isinstance(data, str | os.PathLike)
            and path.exists()
            and Path(data).exists()
            and path.samefile(data)
        ):
            raise InputError(f"{output} is also the input, and would be overwritten")
        if path.suffix.lower() == ".csv":
            write_csv(path, result := self.predict_table(data, layers))
        else:
            write_npz(path, result := self.predict(data, layers))
        return len(next(iter(result.values())))

    def export(self, output: PathLike, layers: Sequence[str] | None = None) -> list[Path]:
        """Write ``.onnx``, ``.stablehlo``, ``.safetensors`` or ``.caffemodel``, by the suffix.

        The first two compute ``layers``, by default what `predict` gives. Returns the files written.
        """
        return export_run(self, _output_path(output, EXPORT_SUFFIXES), layers)

    @managed_runtime()
    def generate(
        self,
        prompt: str,
        *,
        length: int = 200,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int = 0,
    ) -> str:
        """The prompt and ``length`` more tokens. A temperature of 0 takes the likeliest each time."""
        if (vocabulary := self.schema.vocabulary) is None:
            raise InputError("the run was not trained on text, so it has no vocabulary")
        if (
            length < 0
            or not 0 <= temperature < np.inf
            or (top_k is not None and top_k < 1)
            or seed < 0
        ):
            raise InputError("length, temperature and seed cannot be negative, nor top_k below 1")
        if not len(tokens := vocabulary.encode_text(prompt)):
            raise InputError("the prompt is empty", hint="give at least one character or word")
        more = sample_tokens(
            self.net,
            (self.params, self.state),
            tokens,
            np.flatnonzero(np.array(vocabulary.tokens, object) != UNKNOWN),
            temperature=temperature,
            top_k=top_k,
            seed=seed,
        )
        return vocabulary.decode_text(np.array([*tokens, *itertools.islice(more, length)]))

    def output_names(self, layers: Sequence[str] | None = None) -> tuple[str, ...]:
        """The outputs that `predict` gives when it is asked for ``layers``."""
        layers = self.net.predictions() if layers is None else layers
        names = tuple(dict.fromkeys([layers] if isinstance(layers, str) else layers))
        if not names:
            raise InputError("the net has no layer to predict with in the test phase")
        resolve, measures = self.net.phases["test"].resolve, self.net.metrics("test")
        if found := [name for name in names if resolve(name) in measures]:
            raise InputError(f'"{found[0]}" is a loss or metric, which has no value for each row')
        return names

    def _outputs(self, data: Any, layers: Sequence[str]) -> tuple[dict[str, np.ndarray], Dataset]:
        graph = self.net.optimized_graph("test", names := self.output_names(layers))
        dataset = read_input(data, self.schema, graph.fields)
        check_indices(self.net, "test", dataset)
        return self._evaluator.outputs((self.params, self.state), dataset, names), dataset

    def _datasets(self, data: Any, split: str | None) -> Sets:
        section, found = self.job.data, Sets()
        if data is not None and split is not None:
            raise InputError("give other data or the name of a split, not both")
        if not any(map(self.net.metrics, self.net.phases)):
            raise InputError(
                "the net has no loss or metric to evaluate", hint="`predict` gives its outputs"
            )
        if data is not None:
            found["test"] = (
                read_input(data, self.schema, self.net.optimized_graph("test").fields),
                "test",
            )
        else:
            tests = [name for name in section.splits if name not in ("train", "validation")]
            if self.job.lacks_data or not (split or tests or section.validation):
                raise InputError("the job has no test data", hint="give some with --data FILE")
            for name in [split] if split else tests or ["validation"]:
                found[name] = self._split(name), "validation" if name == "validation" else "test"
        for dataset, phase in found.values():
            check_indices(self.net, phase, dataset)
        return found

    def _split(self, name: str) -> Dataset:
        section = self.job.data
        dataset = open_split(section, name, seed=self.job.train.seed, schema=self.schema)
        if self._fingerprints is None or dataset.fingerprint == self._fingerprints.get(name):
            return dataset
        if isinstance(section.splits[name], Holdout):
            raise InputError(
                f"the {name} rows that were held out cannot be found again",
                self.job.at("data", name),
                detail="the training data or the split has changed, so these may have been trained on",
                hint="give other data with --data FILE",
            )
        if section.splits[name] == self._trained_data.splits.get(name):
            log.warning("the %s data has changed since the run was trained", name)
        return dataset


def _output_path(output: PathLike, suffixes: tuple[str, ...]) -> Path:
    path = Path(output)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"cannot write {output}: its suffix should be {' or '.join(suffixes)}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    return path
