"""The library's main functions, which `singax/__init__.py` exposes lazily."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from singax.base.errors import InputError, Problem
from singax.compiler import Net
from singax.data import Schema
from singax.graph import Graph
from singax.inference import Run
from singax.job import build_net
from singax.job.build import field_specs
from singax.job.load import JobLike, Overrides
from singax.kernels.memory import return_freed_memory
from singax.launching import train_job
from singax.layers.layer import Spec
from singax.loading import load_job
from singax.processes.peers import find_peers
from singax.processes.streams import ignoring_output_errors
from singax.runs.weights import CheckpointChoice
from singax.training.callbacks import Callback
from singax.training.console import progress_display

__all__ = ["compile", "fit", "load", "load_job", "train"]

log = logging.getLogger("singax")


def compile(
    job: JobLike | Graph, fields: Mapping[str, Sequence[int]] | Schema | None = None
) -> Net:
    """Compile a job's net to pure JAX functions: `Net.init`, `Net.apply` and `Net.loss`.

    They do not apply the job's ``data.transforms``; `singax.data.augment` does.

    Args:
        job: Anything that `load_job` takes, or a `Graph`.
        fields: The shape of one row of each data field, as in ``{"x": (28, 28, 1), "y": ()}``,
            or the ``schema`` of the data. Without it, the job's data is opened to find out, with a
            warning if it has transforms.
    """
    specs = fields if isinstance(fields, Schema) else _one_row(fields or {})
    if isinstance(job, Graph):
        if not specs:
            hint = 'pass its shapes: fields={"x": (28, 28, 1)}'
            raise InputError("a graph has no data", hint=hint)
        return Net(job, field_specs(specs, 1) if isinstance(specs, Schema) else specs)
    job = load_job(job)
    if job.data.transforms and not specs:
        names = ", ".join(transform.type_name for transform in job.data.transforms)
        cause = f"the compiled net does not apply data.transforms: {names}"
        hint = "apply them with singax.data.augment, and pass its schema to compile as fields"
        log.warning("%s", Problem(cause, job.at("data", "transforms"), hint=hint))
    return build_net(job, specs or None)


def _one_row(shapes: Mapping[str, Sequence[int]]) -> dict[str, Spec]:
    return {name: Spec((1, *shape), jnp.float32) for name, shape in shapes.items()}


def train(
    job: JobLike,
    out: str | os.PathLike[str] | None = None,
    *,
    data: Any = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
) -> Run:
    """Train a job, or resume it if ``out`` already holds its run.

    Args:
        job: Anything that `load_job` takes. A run folder resumes in place.
        out: The run folder; by default a new numbered one under ``runs/``.
        data: A table to train on in place of the job's file, with the same keys: a pandas or Polars
            frame, an Arrow table, a list of dicts or a dict of columns. The run does not store it.
        callbacks: Hooks that run during training; see `Callback`.
        progress: Show a bar, or lines if there is no terminal, on standard error.

    Returns:
        The trained model, at its best checkpoint if there is validation data and else its last.

    Raises:
        InputError: The job or its data has mistakes, or cannot resume this folder.
        RunError: The loss stopped being finite, or memory or disk space ran out.
        Interrupted: A signal stopped the run, after a checkpoint was saved.
    """
    with ignoring_output_errors():
        display = progress_display(sys.stderr) if progress else None
        result = train_job(
            job, out, peers=find_peers(), callbacks=callbacks, display=display, data=data
        )
    return_freed_memory()  # that of the training state, before a checkpoint is read
    return Run(result.folder.location, job=result.job, summary=result.summary)


def fit(
    data: Any,
    label: Any = None,
    out: str | os.PathLike[str] | None = None,
    *,
    task: str | None = None,
    drop: Sequence[str] = (),
    date_order: str | None = None,
    overrides: Overrides = (),
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
) -> Run:
    """Train the job that ``singax init`` would write for a table, with its held-out rows.

    Args:
        data: A pandas or Polars frame, an Arrow table, a list of dicts, a dict of columns, a
            matrix, or the path of anything that ``init`` takes.
        label: The heading of the column to predict, or a list of several. Or else each row's
            label, as in scikit-learn's ``fit(X, y)``. By default a column is guessed.
        task: ``classification``, ``regression``, ``multi-label`` or ``segmentation``, in place of
            the guess.
        drop: Columns that are no inputs.
        date_order: ``dmy``, ``mdy`` or ``ymd``, for dates such as 01/02/24 that fit several.
        overrides: Changes to the guessed job, as in `load_job`.

    ``out``, ``callbacks``, ``progress`` and the result are those of `train`.
    """
    from singax.starter.from_python import starter_job

    job = load_job(starter_job(data, label, task, drop, date_order), overrides)
    return train(job, out, callbacks=callbacks, progress=progress)


def load(
    run: str | os.PathLike[str], *, checkpoint: CheckpointChoice = None, overrides: Overrides = ()
) -> Run:
    """Open a run folder, or one that ``singax convert`` wrote, to evaluate, predict or export.

    Args:
        checkpoint: ``"best"``, ``"last"`` or a step. By default the best where there is validation
            data, and the last otherwise.
        overrides: As in `load_job`, for the test data and for how the model is run.
    """
    return Run(run, checkpoint, overrides)
