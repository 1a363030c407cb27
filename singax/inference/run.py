"""`singax.Run`, the public interface of a trained model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from singax.inference import evaluation, prediction
from singax.inference.calibration import calibrated
from singax.inference.evaluation import Results
from singax.inference.export import export_model
from singax.inference.generation import Generation, Prompt, Sampler
from singax.inference.output import predict_to_file
from singax.inference.readers import read_saved_model
from singax.job import Job
from singax.job.load import Overrides
from singax.layers.layer import Arrays
from singax.runs.weights import CheckpointChoice
from singax.training.summary import Summary

PathLike = str | os.PathLike[str]


class Run:
    """A trained model to evaluate, predict with or export, as `train` and `load` return it.

    It is read from a run folder or a converted folder, and needs no other file. It runs on one
    device, or on the ``cluster.mesh`` of the overrides, whatever it was trained on. Wherever a
    method takes ``data``, that is a file or folder, a source, an array or a dictionary of arrays.
    ``encoding`` states that of a text file, such as ``"cp1251"``. Without it, the file may be
    Unicode, or in the training data's encoding.

    Attributes:
        path: The folder, or its URL.
        job: The stored job, with the overrides.
        schema: The encodings and statistics that were fitted on the training data.
        net: The net's pure functions, which take ``params`` and ``state``.
        params: The trained parameters by name; their EMA, if training kept one.
        state: Non-trainable arrays by name, such as batch norm's running statistics.
        step: The step of the checkpoint that was loaded.
        checkpoint: Which one that is: ``best``, ``last``, ``chosen`` or ``converted``.
        summary: How training ended, with its final ``metrics``, if `singax.train` returned this
            run; otherwise None.
    """

    def __init__(
        self,
        path: PathLike,
        checkpoint: CheckpointChoice = None,
        overrides: Overrides = (),
        *,
        job: Job | None = None,
        summary: Summary | None = None,
    ) -> None:
        self.saved_model = model = read_saved_model(path, checkpoint, overrides, job=job)
        self.path = model.path
        self.job = model.job
        self.schema = model.schema
        self.net = model.net
        self.step = model.step
        self.checkpoint = model.checkpoint
        self.summary = summary

    @property
    def params(self) -> Arrays:
        return self.saved_model.params

    @params.setter
    def params(self, params: Arrays) -> None:
        self.saved_model = calibrated(replace(self.saved_model, params=params))

    @property
    def state(self) -> Arrays:
        return self.saved_model.state

    @state.setter
    def state(self, state: Arrays) -> None:
        self.saved_model = calibrated(replace(self.saved_model, state=state))

    @property
    def calibration(self) -> dict[str, Any] | None:
        """The ``temperature``, ``bias`` and ``threshold`` that the job's ``predict`` section gives."""
        return self.saved_model.stated_calibration or None

    def __repr__(self) -> str:
        return f"<Run {self.path}: the {self.checkpoint} checkpoint, step {self.step}>"

    def _repr_html_(self) -> str:
        """Show the run's results, curves and net in a notebook."""
        # The report is built on this package, so this is the one import that points upwards.
        from singax.report import notebook_html

        return str(notebook_html(self.path))

    def evaluate(
        self, data: Any = None, *, split: str | None = None, encoding: str | None = None
    ) -> Results:
        """Compute the net's losses and metrics, as ``{data set: {metric: value}}``.

        By default it uses the job's test sets, or the validation set if there are none.

        Args:
            data: Other labelled data to evaluate on, reported as ``test``.
            split: ``train``, ``validation`` or the name of one of the job's test sets.
        """
        return evaluation.evaluate(self.saved_model, data, split, encoding)

    def task_metrics(
        self, data: Any = None, *, split: str | None = None, encoding: str | None = None
    ) -> dict[str, dict[str, Any]]:
        """Compute the usual metrics of the task, such as AUC or RMSE, whichever the job lists.

        They are those of `predict_table`'s answers. Each data set has the overall results, a
        trivial ``baseline``'s, and those ``per_class`` or ``per_label``. A language model or an
        autoencoder has none. The arguments are as in `evaluate`.
        """
        return evaluation.evaluate_task(self.saved_model, data, split, encoding)

    def baselines(
        self, data: Any = None, *, split: str | None = None, encoding: str | None = None
    ) -> Results:
        """Score always predicting the training set's majority class, or its mean.

        The arguments and the form of the result are as in `evaluate`.
        """
        return evaluation.baselines(self.saved_model, data, split, encoding)

    def predict(
        self, data: Any, layers: Sequence[str] | None = None, *, encoding: str | None = None
    ) -> dict[str, np.ndarray]:
        """Run the net on ``data``, and return arrays of shape ``[rows, ...]`` by layer name.

        An estimate of a standardised target comes back in the target's original units, and a
        classifier's logits are calibrated if the job says so.

        Args:
            layers: The layers to return. By default those that feed a loss (the logits, for a
                classifier) and those that no other layer reads.
        """
        return prediction.predict(self.saved_model, data, layers, encoding)

    def predict_table(
        self, data: Any, layers: Sequence[str] | None = None, *, encoding: str | None = None
    ) -> dict[str, np.ndarray]:
        """Predict as a table of columns by heading, as ``singax predict`` writes to a CSV file.

        The columns are the rows' IDs if they have any, then the class (as text, if the labels
        were) and each class's probability, or the predicted value.

        Args:
            layers: Layers whose plain values to give instead.
        """
        return prediction.predict_table(self.saved_model, data, layers, encoding)

    def predict_to_file(
        self,
        data: Any,
        output: PathLike,
        layers: Sequence[str] | None = None,
        *,
        encoding: str | None = None,
        rejects: PathLike | None = None,
    ) -> int:
        """Write predictions to a file, a part at a time, and return the number of rows written.

        Args:
            output: A ``.csv`` or ``.parquet`` file for `predict_table`, or an ``.npz`` for
                `predict`. For a segmentation it may be a folder, which gets a PNG mask for each image.
            rejects: A ``.csv`` file that gets the bad rows, each with its line and the cause. They
                then raise no error, and predictions without IDs start with their rows' lines.
        """
        model, aside = self.saved_model, None if rejects is None else Path(rejects)
        return predict_to_file(model, data, Path(output), layers, encoding, aside).rows

    def export(
        self,
        output: PathLike,
        layers: Sequence[str] | None = None,
        *,
        float64: bool = False,
        format: str | None = None,
    ) -> list[Path]:
        """Export the model in the format that the suffix names, and return the files written.

        Args:
            output: An ``.onnx`` or ``.stablehlo`` file for a program with its preprocessing, or a
                ``.safetensors`` or ``.caffemodel`` file for the weights alone.
            layers: The outputs of a program; by default those of `predict`.
            float64: Make a program take a table, and give its numeric label, as float64. Large
                values such as timestamps need that. The net still computes in float32.
            format: ``"transformers"`` gives a pretrained model back as the folder ``output``, which
                Transformers' ``from_pretrained`` loads.
        """
        return export_model(self.saved_model, Path(output), layers, float64=float64, format=format)

    def generate(
        self,
        prompt: Prompt,
        *,
        length: int = 200,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        chat: bool | None = None,
        stream: bool = False,
    ) -> Any:
        """Sample text from a language model, and return the prompt with its continuation.

        It stops early at the model's end token. A chat gives the assistant's answer alone, and a
        prompt of token ids gives a list of ids.

        Args:
            prompt: A string, a list of ``{"role": ..., "content": ...}`` messages, or token ids.
            length: The most tokens to add.
            temperature: Divides the logits; 0 is greedy decoding.
            top_k: Sample only from this many of the likeliest tokens.
            top_p: Then only from the fewest that together have this probability.
            chat: Put a string into the chat template as the user's message. That is the default
                for a run that was trained on messages.
            stream: Return an iterator, which yields the result piece by piece as it is generated.
        """
        sampler = Sampler(temperature, top_k, top_p)
        made = Generation(self.saved_model, prompt, sampler, length=length, seed=seed, chat=chat)
        if stream:
            return made.stream()
        return list(made.stream()) if made.of_ids else "".join(made.stream())
