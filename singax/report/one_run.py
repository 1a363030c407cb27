"""The part of a page that is about one run."""

from collections.abc import Iterator, Mapping
from functools import partial

from singax.base.errors import InputError
from singax.compiler.runtime import managed_runtime
from singax.drawing.drawing import Drawing
from singax.profiling.profile import LayerProfile, layer_times
from singax.report import samples
from singax.report.curves import curves_of
from singax.report.markup import (
    Content,
    Markup,
    note,
    number,
    scrolling,
    section,
    shortened,
    table,
    tag,
)
from singax.report.mistakes import judged_outputs, mistakes
from singax.report.predictions import Sample, draw_sample
from singax.report.run_view import Subject
from singax.report.style import COLOURS

MAX_LAYERS_TIMED = 40
_TIMING_SECONDS = 0.5


def title(subject: Subject) -> str:
    return subject.status.name or subject.folder.location.rpartition("/")[2]


def state(subject: Subject) -> Markup:
    return tag("span", subject.status.state, class_=f"state {subject.status.state}")


def glance_at(subject: Subject) -> Markup:
    """What needs neither the data nor the model."""
    result = subject.status.result
    results = {f"{result.set} {k}": result.shown(k) for k in result.metrics} if result else {}
    told = note(f"The results are those logged at step {result.step:,}.") if result else None
    parts = [curves_of(subject), subject.attempt("the net", partial(_graph, subject))]
    return tag("article", _header(subject, results), told, _left_out(subject), parts)


def all_about(subject: Subject, *, curves: bool, rows: int, timing: bool) -> Markup:
    run = subject.attempt("the results", lambda: subject.run)
    sample = subject.attempt("the results", partial(draw_sample, subject, rows)) if run else None
    results = subject.attempt("the metrics", partial(_results, sample)) if sample else None
    told = None
    if run and sample and results:
        model = "the converted model" if run.checkpoint == "converted" else None
        model = model or f"the {run.checkpoint} checkpoint, step {run.step:,}"
        told = note(f"The results are those of {model}, on {sample}.")
    graph = subject.attempt("the net", partial(_graph, subject))
    times = subject.attempt("the layers' times", partial(_times, subject)) if timing else None
    parts = [
        curves_of(subject) if curves else None,
        list(_behaviour(subject, sample)) if run else None,
        tag("div", graph, times, class_="columns"),
        subject.attempt("the job", partial(_job, subject)),
    ]
    return tag("article", _header(subject, results or {}), told, _left_out(subject), parts)


@managed_runtime()
def _results(sample: Sample) -> dict[str, str]:
    return {f"{sample.name} {name}": number(value) for name, value in sample.metrics().items()}


def _header(subject: Subject, results: Mapping[str, str]) -> Content:
    status = subject.status
    facts = dict(results) | ({"steps": status.progress} if status.progress else {})
    tiles = [tag("div", tag("dt", name), tag("dd", value)) for name, value in facts.items()]
    return [
        tag("h1", title(subject)),
        tag("p", state(subject), " ", tag("span", str(subject), class_="note")),
        status.error and tag("p", status.error),
        tag("dl", tiles, class_="facts") if tiles else None,
    ]


def _left_out(subject: Subject) -> Content:
    return [tag("p", tag("b", "Left out: "), line) for line in subject.omissions()]


def _behaviour(subject: Subject, sample: Sample | None) -> Iterator[Content]:
    """Text, reconstructions or mistakes, by the kind of model."""
    run = subject.run
    if samples.is_language_model(run):
        yield subject.attempt("the samples", partial(samples.samples, run, sample))
        return
    if sample is None:
        return
    if run.net.graph.mixes_rows:
        subject.leave_out("the mistakes", "the net lets the rows of a batch meet")
        return
    targets = judged_outputs(run)
    if node := samples.rebuilder(run):
        yield subject.attempt("the reconstructions", partial(samples.reconstructions, sample, node))
        targets = {name: pair for name, pair in targets.items() if name not in node.inputs}
    elif not targets:
        subject.leave_out("the mistakes", "no output of the net is compared with one data field")
    for name, (edge, meaning) in targets.items():
        suffix = f": {name}" if len(targets) > 1 else ""
        yield subject.attempt("the mistakes", partial(mistakes, sample, edge, meaning, suffix))


def _graph(subject: Subject) -> Markup:
    picture = Drawing(subject.net, title(subject), "train", None).to_svg()
    return section("Net", scrolling(tag("div", Markup(picture), class_="graph")))


def _times(subject: Subject) -> Markup:
    if not subject.job.has_loss:
        raise InputError("the net has no loss, and so no training step")
    layers = layer_times(subject.net, subject.job.train, _TIMING_SECONDS)

    def both(layer: LayerProfile) -> float:
        return layer.forward_ms + layer.backward_ms

    total, longest = sum(map(both, layers)) or 1, max(map(both, layers)) or 1
    slowest = {layer.name for layer in sorted(layers, key=both)[-MAX_LAYERS_TIMED:]}
    rows = [
        [
            tag("span", shortened(layer.name, 32), title=f"{layer.name} ({layer.type})"),
            _bar(layer.forward_ms / longest, layer.backward_ms / longest),
            f"{both(layer) / total:.0%}",
            f"{layer.forward_ms:.3f}",
            f"{layer.backward_ms:.3f}",
        ]
        for layer in layers
        if layer.name in slowest
    ]
    told = note(
        f"For a batch of {subject.job.train.batch_size:,} rows, with each layer run alone for a "
        f"moment on the machine that wrote this page: {total:.3g} ms in all.",
        f" These are the slowest {len(rows)} of {len(layers):,}." * (len(rows) < len(layers)),
        " The run was training meanwhile." * (subject.status.state == "running"),
    )
    passes = [
        [tag("span", "■\N{NO-BREAK SPACE}", style=f"color:{colour}"), f"{name} ms"]
        for name, colour in zip(("forward", "backward"), COLOURS, strict=False)
    ]
    return section("Time by layer", told, table(["layer", "", "share", *passes], rows, range(2, 5)))


def _bar(*shares: float) -> Markup:
    pairs = zip(shares, COLOURS, strict=False)
    parts = [tag("span", style=f"width:{share:.1%};background:{colour}") for share, colour in pairs]
    return tag("div", parts, class_="bar")


def _job(subject: Subject) -> Markup:
    summary = tag("summary", "The job as it was trained, with every default")
    return section("Job", tag("details", summary, tag("pre", subject.job.to_yaml())))
