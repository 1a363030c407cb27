"""The library's main functions, which `singax/__init__.py` exposes lazily."""

import os
import sys
from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from singax.base.errors import InputError
from singax.compiler import Net
from singax.graph import Graph
from singax.inference import Run
from singax.job import build_net
from singax.job.load import JobLike, Overrides
from singax.launching import train_job
from singax.layers.layer import Spec
from singax.loading import load_job
from singax.processes.peers import find_peers
from singax.runs.weights import CheckpointChoice
from singax.training.callbacks import Callback
from singax.training.console import progress_display

__all__ = ["compile", "load", "load_job", "train"]


def compile(job: JobLike | Graph, fields: Mapping[str, Sequence[int]] | None = None) -> Net:
    """Compile a job's net to pure JAX functions: `Net.init`, `Net.apply` and `Net.loss`.

    Args:
        job: Anything that `load_job` takes, or a `Graph`.
        fields: The shape of one row of each data field, as in ``{"x": (28, 28, 1), "y": ()}``.
            Without it, the job's data is opened to find out.
    """
    specs = {name: Spec((1, *shape), jnp.float32) for name, shape in (fields or {}).items()}
    if not isinstance(job, Graph):
        return build_net(load_job(job), specs or None)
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
        callbacks: Hooks that run during training; see `Callback`.
        progress: Show a bar, or lines if there is no terminal, on standard error.

    Returns:
        The trained model, at its best checkpoint if there is validation data and else its last.

    Raises:
        InputError: The job or its data has mistakes, or cannot resume this folder.
        RunError: The loss stopped being finite, or memory or disk space ran out.
        Interrupted: A signal stopped the run, after a checkpoint was saved.
    """
    display = progress_display(sys.stderr) if progress else None
    result = train_job(job, out, peers=find_peers(), callbacks=callbacks, display=display)
    return Run(result.folder.location, job=result.job, summary=result.summary)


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
