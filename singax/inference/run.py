"""A trained run, loaded from its folder."""

import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from singax.base.errors import InputError
from singax.base.files import replacing, writing
from singax.compiler import Net
from singax.data import (
    Dataset,
    Holdout,
    Schema,
    baseline,
    open_split,
    prediction_table,
    read_input,
    write_csv,
)
from singax.data.vocabulary import UNKNOWN
from singax.inference.generation import sample_tokens
from singax.inference.readout import Readout, readout, table_layers
from singax.job import Job
from singax.job.load import Overrides, load_job
from singax.job.prepare import check_indices, field_specs, job_kernels
from singax.layers.layer import Phase
from singax.partition import ClusterSection, Placement, make_mesh
from singax.partition.mesh import MeshAxes
from singax.runs.changes import check_same_model
from singax.runs.folder import RunFolder
from singax.runs.weights import Which, choose_checkpoint, safetensors_bytes, write_npz
from singax.training.computing import computing
from singax.training.evaluation import Evaluator
from singax.training.trainer import Summary

log = logging.getLogger("singax")

PathLike = str | os.PathLike[str]


class Run:
    """The model of a run folder. It needs neither the job file nor the training data.

    It runs on one device of the machine at hand, whatever cluster it was trained on. Wherever it
    takes data, that is a file or folder, a source, an array, or a dictionary of arrays by field.

    Attributes:
        path: The run folder.
        job: The stored job.
        net: Its pure functions, which take ``params`` and ``state``.
        step: The step of the checkpoint that was loaded.
        checkpoint: Which one that is: ``best``, ``last`` or ``chosen``.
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
        folder = RunFolder(path)
        self.path, self.summary = folder.path, summary
        manifest, trained = folder.manifest(), folder.trained_job()
        self._schema, self._fingerprints = Schema.from_json(manifest.schema), manifest.fingerprints
        stored = load_job(folder.job_file) if folder.job_file.exists() else trained
        self.job = job or load_job(stored, overrides)  # only a job in memory has its arrays
        check_same_model(trained, self.job, folder)
        self._trained_data, train = trained.data, self.job.train
        mesh = _one_device(stored.cluster, self.job.cluster)
        rows = train.eval_batch_size or train.rows_per_part
        kernels = job_kernels(self.job, mesh)
        self.net = Net(self.job.net, field_specs(self._schema, rows), kernels, train.precision)
        placement = Placement(mesh, {})
        loaded, self.checkpoint = choose_checkpoint(folder, checkpoint)
        self.step = loaded.progress.step
        self.params, self.state = jax.device_put(loaded.weights(), placement.everywhere)
        self._evaluator = Evaluator(self.net, self.job.data, self._schema, placement, rows)

    def __repr__(self) -> str:
        return f"<Run {self.path}: the {self.checkpoint} checkpoint, step {self.step}>"

    @computing()
    def evaluate(
        self, data: Any = None, *, split: str | None = None
    ) -> dict[str, dict[str, float]]:
        """The results by data set: of the job's test sets, of one ``split``, or of other ``data``."""
        return {
            name: self._evaluator.metrics((self.params, self.state), dataset, phase)
            for name, (dataset, phase) in self._datasets(data, split).items()
        }

    def baselines(
        self, data: Any = None, *, split: str | None = None
    ) -> dict[str, dict[str, float]]:
        """What the training set's majority class, or its mean, scores on the same data."""
        found = (readout(self.net, name) for name in self.net.predictions())
        main = next((r for r in found if r.target and r.judge), Readout())
        ignore = getattr(main.judge.layer, "ignore", None) if main.judge else None
        return {
            name: baseline(dataset, self._schema, main.target, main.kind, ignore=ignore)
            for name, (dataset, _) in self._datasets(data, split).items()
            if main.target in dataset.encodings and main.target
        }

    @computing()
    def predict(self, data: Any, layers: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """Outputs by layer name, with a row for each input row.

        By default they are the layers that the losses judge (so logits, for a classifier) and
        those that nothing reads. An estimate of a standardised target is in the original units.
        """
        outputs, _ = self._outputs(data, layers or self.net.predictions())
        for name, output in outputs.items():
            meaning = readout(self.net, name)
            if meaning.kind == "values" and meaning.target:
                restored = self._schema.restore(meaning.target, output.reshape(len(output), -1))
                if restored.dtype.kind == "f" and restored.size == output.size:
                    outputs[name] = restored.reshape(output.shape).astype(np.float32)
        return outputs

    @computing()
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
        return prediction_table(shown, kinds, self._schema, dataset)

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

    def export(self, output: PathLike) -> None:
        """Write the parameters and statistics, under their names, as ``.safetensors``."""
        path = _output_path(output, (".safetensors",))
        arrays = jax.device_get({**self.params, **self.state})
        content = safetensors_bytes(arrays, {"step": str(self.step), "checkpoint": self.checkpoint})
        with writing(path), replacing(path) as scratch:
            scratch.write_bytes(content)

    @computing()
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
        if (vocabulary := self._schema.vocabulary) is None:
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

    def _outputs(self, data: Any, layers: Sequence[str]) -> tuple[dict[str, np.ndarray], Dataset]:
        names = tuple(dict.fromkeys([layers] if isinstance(layers, str) else layers))
        if not names:
            raise InputError("the net has no layer to predict with in the test phase")
        graph = self.net.program("test", names)
        if measures := [name for name in names if name in self.net.metrics("test")]:
            raise InputError(
                f'"{measures[0]}" is a loss or metric, which has no value for each row'
            )
        dataset = read_input(data, self._schema, graph.fields)
        check_indices(self.net, "test", dataset)
        return self._evaluator.outputs((self.params, self.state), dataset, names), dataset

    def _datasets(self, data: Any, split: str | None) -> dict[str, tuple[Dataset, Phase]]:
        section, found = self.job.data, dict[str, tuple[Dataset, Phase]]()
        if data is not None and split is not None:
            raise InputError("give other data or the name of a split, not both")
        if data is not None:
            found["test"] = read_input(data, self._schema, self.net.program("test").fields), "test"
        else:
            tests = [name for name in section.splits if name not in ("train", "validation")]
            if not (split or tests or section.validation):
                raise InputError("the job has no test data", hint="give some with --data FILE")
            for name in [split] if split else tests or ["validation"]:
                found[name] = self._split(name), "validation" if name == "validation" else "test"
        for dataset, phase in found.values():
            check_indices(self.net, phase, dataset)
        return found

    def _split(self, name: str) -> Dataset:
        section = self.job.data
        dataset = open_split(section, name, seed=self.job.train.seed, schema=self._schema)
        if dataset.fingerprint == self._fingerprints.get(name):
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


def _one_device(stored: ClusterSection, given: ClusterSection) -> Mesh:
    """An accelerator that was trained on may be absent here, so it is used only if it is found."""
    if given.mesh != stored.mesh:
        raise InputError("a trained run is used on one device, so cluster.mesh cannot be set")
    asked = given.device == "cpu" or given.device != stored.device
    return make_mesh(ClusterSection(device=given.device if asked else "auto", mesh=MeshAxes()))


def _output_path(output: PathLike, suffixes: tuple[str, ...]) -> Path:
    path = Path(output)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"cannot write {output}: its suffix should be {' or '.join(suffixes)}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    return path
