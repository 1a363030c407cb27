"""A whole SINGA job as one of ours."""

from singax.base.errors import Problems
from singax.graph.shapes import ShapeInference
from singax.importers.protobuf import Message
from singax.importers.singa.builder import Shared
from singax.importers.singa.cluster import translate_cluster
from singax.importers.singa.data import Feed, read_feed, settle_data
from singax.importers.singa.dialects import read_job
from singax.importers.singa.kinds import subject
from singax.importers.singa.net import translate_net
from singax.importers.singa.params import Params
from singax.importers.singa.selection import in_phase, usable_layers
from singax.importers.singa.train import EVALUATIONS, algorithm_of, translate_train
from singax.importers.singa.updater import translate_updater
from singax.importers.translation import Reading
from singax.job.document import Table
from singax.layers.layer import PHASES, Phase


def translate(reading: Reading, problems: Problems) -> Table:
    """The job's document. Its mistakes, and the fields that are not supported, go to ``problems``."""
    job, early = read_job(reading, problems)
    variants, feeds = _phases(job, reading, problems)
    layers = list({id(layer): layer for phase in PHASES for layer in variants[phase]}.values())
    run = {
        k: feed for k, feed in feeds.items() if k == "train" or job[f"{EVALUATIONS[k]}_steps"] > 0
    }
    data, algorithm = settle_data(run, layers, reading, problems), "bp"
    with problems.gather():
        algorithm = algorithm_of(job)
    params = Params(layers, reading, loaded=job.has("checkpoint_path"))
    names = {*data.fields, *(layer.name for layer in layers)}
    shared = Shared(
        reading, params, names, early, algorithm == "cd", data.vocabulary, ShapeInference({})
    )
    inputs = {
        phase: feeds.get(phase, feeds.get("test", feeds["train"])).values(data.fields, data.shapes)
        for phase in PHASES
    }
    entries = translate_net(job.neuralnet, variants, inputs, shared, problems)
    document, groups = Table(job.position), max(job.cluster.nworker_groups, 1)
    if job.name.strip():
        document.put("name", job.name, job.at("name"))
    document.put("origin", params.origin(), job.position)
    document.put("data", data.section, feeds["train"].store.position)
    document.put("net", entries, job.at("neuralnet"))
    document.put("updater", translate_updater(job, groups, reading, problems), job.at("updater"))
    document.put("train", translate_train(job, algorithm, run, layers, reading), job.position)
    before = len(problems.found)
    with problems.gather():
        if cluster := translate_cluster(job.cluster, entries, reading):
            document.put("cluster", cluster, job.at("cluster"))
    if len(problems.found) > before:
        job.skip("cluster")
    job.neuralnet.skip("unroll_len", "partition_dim")
    job.report_unread(problems)
    return document


def _phases(
    job: Message, reading: Reading, problems: Problems
) -> tuple[dict[Phase, list[Message]], dict[Phase, Feed]]:
    """The layers of each phase, and the input of those that have one.

    The test phase also serves to predict, so it is built even if the job tests nothing.
    """
    layers = usable_layers(job.neuralnet, reading, problems)
    phases = [phase for phase in PHASES if phase != "validation" or job.validate_steps > 0]
    variants = {phase: in_phase(layers, phase, problems) for phase in phases}
    used = {id(layer) for selected in variants.values() for layer in selected}
    for layer in layers:
        if id(layer) not in used:
            layer.skip()
            reading.note(f"{subject(layer)} is in no phase that the job runs", layer.position)
    feeds = {k: feed for k in phases if (feed := read_feed(variants[k], reading, problems))}
    if "train" not in feeds:
        problems.add(
            "the net has no supported input layer for training",
            job.at("neuralnet"),
            hint="--data FRAGMENT takes the place of a layer that has no srclayers",
        )
        feeds = {"train": Feed(job.neuralnet.layer[0])}  # so that the other layers are checked
    variants.setdefault("validation", variants["test"])
    return variants, feeds
