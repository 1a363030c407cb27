"""The library's calls. `singax/__init__.py` exposes them lazily."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Unpack

import jax.numpy as jnp

from singax.base.errors import InputError
from singax.cluster import running
from singax.cluster.peers import find_peers
from singax.compiler import Net
from singax.formats.opening import JobOptions, open_job
from singax.graph import Graph
from singax.inference import Run
from singax.job import Job
from singax.job.load import JobLike, Overrides
from singax.job.prepare import compile_job
from singax.layers.layer import Spec
from singax.runs.folder import job_and_folder
from singax.runs.weights import Which
from singax.training.callbacks import Callback
from singax.training.console import progress_display

__all__ = ["compile", "load", "load_job", "train"]


def load_job(source: JobLike, overrides: Overrides = (), **options: Unpack[JobOptions]) -> Job:
    """Read and validate a job, a Caffe net or solver, or a SINGA job.

    Args:
        source: A file, a folder with a ``job.yaml``, or a dictionary of the same form. In a
            dictionary, ``net`` may be a `Graph`, and sources and updaters may be objects.
        overrides: ``{"updater.lr": 0.1}``, or ``["updater.lr=0.1"]`` as on the command line.
        options: As on the command line: ``data`` (a fragment's file) and ``weights`` (a file, or
            several); for other systems' files also ``root``, ``input_shape``, ``until``, ``layers``
            (as ``--map-layer``: from theirs to ours), ``stages``, ``level`` and ``cluster``.

    Raises:
        InputError: With every independent mistake.
    """
    return open_job(source, overrides, False, **options)


def compile(job: JobLike | Graph, fields: Mapping[str, Sequence[int]] | None = None) -> Net:
    """The pure functions of a job's net: `Net.init`, `Net.apply` and `Net.loss`.

    Args:
        job: Anything that `load_job` takes, or a `Graph`.
        fields: The shape of one row of each data field, as in ``{"x": (28, 28, 1), "y": ()}``.
            Without it, the job's data is opened to find out.
    """
    specs = {name: Spec((1, *shape), jnp.float32) for name, shape in (fields or {}).items()}
    if not isinstance(job, Graph):
        return compile_job(load_job(job), specs)
    if not specs:
        raise InputError("a graph has no data", hint='pass its shapes: fields={"x": (28, 28, 1)}')
    return Net(job, specs)


def train(
    job: JobLike,
    out: str | os.PathLike[str] | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
) -> Run:
    """Train a job, or resume it if ``out`` already holds its run.

    Args:
        job: Anything that `load_job` takes. A run folder resumes in place.
        out: The run folder; by default a new numbered one under ``runs/``.
        progress: Show a bar, or lines if there is no terminal, on standard error.

    Raises:
        InputError: The job or its data has mistakes, or cannot resume this folder.
        RunError: The loss stopped being finite, or memory or disk space ran out.
        Interrupted: A signal stopped the run, after a checkpoint was saved.
    """
    source, folder = job_and_folder(job, out)
    loaded = open_job(source, training=True)
    display = progress_display(sys.stderr) if progress else None
    outcome = running.train(loaded, folder, find_peers(), callbacks, display)
    return Run(outcome.folder.location, job=loaded, summary=outcome.summary)


def load(
    run: str | os.PathLike[str], *, checkpoint: Which = None, overrides: Overrides = ()
) -> Run:
    """Open a run folder, or one that ``singax convert`` wrote, to evaluate, predict or export.

    Args:
        checkpoint: ``"best"``, ``"last"`` or a step. By default the best where there is validation
            data, and the last otherwise.
        overrides: As in `load_job`, for the test data and for how the model is run.
    """
    return Run(run, checkpoint, overrides)
