"""Adding a loss to an imported deploy net, so that it can be fine-tuned and evaluated."""

from singax.base.errors import InputError, Problems
from singax.base.notices import note
from singax.data.sources.synthetic import Declared
from singax.graph import Node, select_phase
from singax.importers.builder import table
from singax.job import Job, build_net
from singax.job.document import Table
from singax.job.load import build_job, job_document
from singax.layers import Softmax


def with_classifier_loss(job: Job) -> Job:
    """Add ``softmax_loss`` and ``accuracy`` to an imported net that ends in a softmax.

    The job comes back unchanged if it was not imported, has a loss already, or does not suit one.
    """
    if not job.origin or job.has_loss or job.net.by_name.keys() & {"loss", "accuracy", "label"}:
        return job
    last = select_phase(job.net, "test", Problems()).by_name.get(job.net.nodes[-1].name)
    if last is None or not isinstance(last.layer, Softmax):
        return job
    try:
        completed = build_job(lambda problems: _with_loss(job_document(job, problems), job, last))
        build_net(completed)
    except InputError:  # the net classifies each pixel, say, or the data has no labels
        return job
    note(f'the net has no loss, so one is added to "{last.inputs[0]}", with an accuracy')
    return completed


def _with_loss(document: Table, job: Job, last: Node) -> Table:
    """A copy of a job's document, with a loss and an accuracy for the softmax ``last``."""
    # Without a loss in the test phase, the net's outputs there stay what they were.
    loss = {"name": "loss", "type": "softmax_loss", "from": [last.inputs[0], "label"]}
    accuracy = {"name": "accuracy", "type": "accuracy", "from": [last.name, "label"]}
    added = [table(last.position, **loss, phases=["train", "validation"])]
    document = document.pick(document)
    document["net"] = [*document["net"], *added, table(last.position, **accuracy)]
    if isinstance(job.data.train, Declared):
        data = document["data"] = document["data"].pick(document["data"])
        fields = {**job.data.train.fields, "label": ()}
        data["train"] = table(data.at("train"), **data["train"] | {"fields": fields})
    return document
