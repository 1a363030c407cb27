"""The SINGA importer's entry point: a job file to a job document."""

from collections.abc import Sequence

from singax.base.errors import Problems
from singax.importers.builder import NetBuilder
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest
from singax.importers.singa.cluster import translate_cluster
from singax.importers.singa.data import DataFeed, read_feed, translate_data
from singax.importers.singa.dialects import read_job
from singax.importers.singa.layer_context import NetContext
from singax.importers.singa.layer_types import subject
from singax.importers.singa.net import translate_net
from singax.importers.singa.params import ParamTranslator
from singax.importers.singa.phases import in_phase, usable_layers
from singax.importers.singa.train import EVALUATIONS, algorithm_of, translate_train
from singax.importers.singa.updater import translate_updater
from singax.job.document import Table
from singax.layers.layer import PHASES, Phase


def translate_job(request: ImportRequest, problems: Problems) -> Table:
    """Translate a SINGA job file. Mistakes and unsupported fields go to ``problems``."""
    job, early_dialect = read_job(request, problems)
    phase_layers, feeds = _layers_and_feeds(job, request, problems)
    layers = list({id(layer): layer for phase in PHASES for layer in phase_layers[phase]}.values())
    active_feeds = {
        k: feed for k, feed in feeds.items() if k == "train" or job[f"{EVALUATIONS[k]}_steps"] > 0
    }
    data, algorithm = translate_data(active_feeds, layers, request, problems), "bp"
    with problems.gather():
        algorithm = algorithm_of(job)
    params = ParamTranslator(layers, request, loaded=job.has("checkpoint_path"))
    builder = NetBuilder("singa", [*data.fields, *(layer.name for layer in layers)])
    params.record_origin(builder)
    context = NetContext(
        request, builder, params, early_dialect, algorithm == "cd", data.vocabulary
    )
    inputs = {
        phase: feeds.get(phase, feeds.get("test", feeds["train"])).values(data.fields, data.shapes)
        for phase in PHASES
    }
    entries = translate_net(job.neuralnet, phase_layers, inputs, data.fields, context, problems)
    document, groups = Table(job.position), max(job.cluster.nworker_groups, 1)
    if job.name.strip():
        document.put("name", job.name, job.at("name"))
    document.put("origin", builder.origin(), job.position)
    document.put("data", data.section, feeds["train"].store.position)
    document.put("net", entries, job.at("neuralnet"))
    document.put("updater", translate_updater(job, groups, request, problems), job.at("updater"))
    document.put(
        "train", translate_train(job, algorithm, active_feeds, layers, request), job.position
    )
    if cluster := _cluster(job, entries, request, problems):
        document.put("cluster", cluster, job.at("cluster"))
    job.neuralnet.skip("unroll_len", "partition_dim")
    job.report_unread(problems)
    return document


def _cluster(
    job: Message, entries: Sequence[Table], request: ImportRequest, problems: Problems
) -> Table | None:
    """The job's ``cluster`` section, or None after a mistake."""
    with problems.gather():
        return translate_cluster(job.cluster, entries, request)
    job.skip("cluster")  # so that its unread fields are not reported too
    return None


def _layers_and_feeds(
    job: Message, request: ImportRequest, problems: Problems
) -> tuple[dict[Phase, list[Message]], dict[Phase, DataFeed]]:
    """The layers of each phase of a SINGA job, and the data feed of each phase that has one.

    The test phase also serves to predict, so it is built even if the job tests nothing.
    """
    layers = usable_layers(job.neuralnet, request, problems)
    phases = [phase for phase in PHASES if phase != "validation" or job.validate_steps > 0]
    phase_layers = {phase: in_phase(layers, phase, problems) for phase in phases}
    used = {id(layer) for selected in phase_layers.values() for layer in selected}
    for layer in layers:
        if id(layer) not in used:
            layer.skip()
            request.note(f"{subject(layer)} is in no phase that the job runs", layer.position)
    feeds = {k: feed for k in phases if (feed := read_feed(phase_layers[k], request, problems))}
    if "train" not in feeds:
        problems.add(
            "the net has no supported input layer for training",
            job.at("neuralnet"),
            hint="--data FRAGMENT takes the place of a layer that has no srclayers",
        )
        feeds = {"train": DataFeed(job.neuralnet.layer[0])}  # so that the other layers are checked
    phase_layers.setdefault("validation", phase_layers["test"])
    return phase_layers, feeds
