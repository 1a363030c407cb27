"""Loading a `SavedModel`, with one reader for each kind of folder."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

import jax

from singax.base.errors import InputError, Problems
from singax.compiler import Net
from singax.data import Schema
from singax.data.text.token_ids import TokenIds
from singax.inference import converted
from singax.inference.calibration import calibrated
from singax.inference.saved_model import SavedModel, TrainingData
from singax.job import Job, build_net
from singax.job.build import field_specs
from singax.job.document import Table
from singax.job.load import JobLike, Overrides, build_job, job_document
from singax.job.overlay import with_override
from singax.job.sections.cluster import ClusterSection
from singax.prepare.devices import make_mesh, place
from singax.prepare.monitor import warn_of_unstated_direction
from singax.runs.changes import check_same_model
from singax.runs.folder import RunFolder
from singax.runs.remote import as_url
from singax.runs.weights import CheckpointChoice, choose_checkpoint
from singax.sharding import MeshAxes, Placement
from singax.training.averaged_statistics import warn_if_unmeasured
from singax.training.evaluation import Evaluator


def read_saved_model(
    path: str | os.PathLike[str],
    checkpoint: CheckpointChoice = None,
    overrides: Overrides = (),
    *,
    job: Job | None = None,
) -> SavedModel:
    """Load the model in a run folder, or in a folder that ``singax convert`` wrote.

    Args:
        checkpoint: ``"best"``, ``"last"`` or a step; by default the best if there is one.
        overrides: Changes to the stored job, as ``--set`` gives them.
        job: The job that has just trained this run, to use in place of the stored one. Data given
            as arrays in memory is not stored, so only this job can still evaluate on it.
    """
    folder = RunFolder(path)
    if folder.exists or not converted.is_converted(folder.path):
        return _read_run(folder, checkpoint, overrides, job)
    if checkpoint is not None:
        raise InputError(f"{folder} is a converted model, which has no checkpoints")
    return _read_converted(folder, overrides)


def _read_run(
    folder: RunFolder, choice: CheckpointChoice, overrides: Overrides, job: Job | None
) -> SavedModel:
    manifest = folder.manifest()
    trained = folder.trained_job(manifest)
    schema = Schema.from_json(manifest.schema)
    if job is None:
        job = _inference_job(folder.job_file if folder.job_file.exists() else trained, overrides)
        cluster = job.cluster
    else:
        cluster = ClusterSection(device=_inference_device(job.cluster.device))
    check_same_model(trained, job, folder)
    schema = _with_any_length(schema, job)
    net, placement, evaluator = _build_on_devices(job, schema, cluster)
    checkpoint, label = choose_checkpoint(folder, choice)
    if label == "best":
        warn_of_unstated_direction(job, net)
    params, state = placement.put(checkpoint.weights())
    warn_if_unmeasured(net, checkpoint)
    model = SavedModel(
        path=_path_or_url(folder),
        job=job,
        schema=schema,
        net=net,
        params=params,
        state=state,
        step=checkpoint.progress.step,
        checkpoint=label,
        evaluator=evaluator,
        training_data=TrainingData(trained.data, manifest.fingerprints),
    )
    return calibrated(model, checkpoint.calibration)


def _with_any_length(schema: Schema, job: Job) -> Schema:
    """Let a net that was trained on full windows of text read shorter rows too, if it can."""
    tokens = {n: e for n, e in schema.encodings.items() if isinstance(e, TokenIds) and not e.padded}
    if not tokens:
        return schema
    changed = {name: each.model_copy(update={"padded": True}) for name, each in tokens.items()}
    padded = Schema.model_validate({**dict(schema), "encodings": {**schema.encodings, **changed}})
    build_net(job, padded, problems=(problems := Problems()))
    return schema if problems.found else padded


def _read_converted(folder: RunFolder, overrides: Overrides) -> SavedModel:
    job = _inference_job(folder.job_file, overrides)
    schema = converted.read_schema(folder.path, job)
    net, placement, evaluator = _build_on_devices(job, schema, job.cluster)
    params, state = converted.read_weights(folder.path, job, net)
    params, state = dict(params), placement.put(state)
    for name in params:  # one at a time, so that a large model is not in memory twice
        params |= jax.block_until_ready(placement.put({name: params[name]}))
    model = SavedModel(
        path=_path_or_url(folder),
        job=job,
        schema=schema,
        net=net,
        params=params,
        state=state,
        step=0,
        checkpoint="converted",
        evaluator=evaluator,
        training_data=None,
    )
    return calibrated(model)


def _path_or_url(folder: RunFolder) -> Path | str:
    return as_url(folder.location) or folder.path


def _inference_job(stored: JobLike, overrides: Overrides) -> Job:
    """Read a stored job for inference: of its ``cluster`` settings, only ``device: cpu`` is kept."""

    def read(problems: Problems) -> Table:
        document = job_document(stored, problems)
        cluster = document.get("cluster")
        device = _inference_device(cluster.get("device") if isinstance(cluster, Table) else None)
        return with_override(document, ("cluster", {"device": device}), problems)

    return build_job(read, overrides)


def _inference_device(trained_on: str | None) -> Literal["cpu", "auto"]:
    """The ``cluster.device`` to load a model on: never an accelerator that may be absent here."""
    return "cpu" if trained_on == "cpu" else "auto"


def _build_on_devices(
    job: Job, schema: Schema, cluster: ClusterSection
) -> tuple[Net, Placement, Evaluator]:
    """Build a job's net for inference on one device, or on the mesh that ``cluster`` names."""
    if cluster.mesh == "auto":
        raise InputError("the planner plans training; to use a run, spell out cluster.mesh")
    mesh = make_mesh(cluster.model_copy(update={"mesh": cluster.mesh or MeshAxes()}))
    batch_size = job.train.eval_batch_size or job.train.rows_per_part
    net = build_net(job, field_specs(schema, batch_size), mesh)
    placement = place(replace(job, cluster=cluster), net, mesh)
    return net, placement, Evaluator(net, job.data, schema, placement, batch_size, trained=True)
