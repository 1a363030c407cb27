"""The part of a report that describes one run: results, curves, mistakes, net, timing and job."""

from collections.abc import Iterator, Mapping
from functools import partial

from singax.base.errors import InputError
from singax.compiler import Net
from singax.compiler.runtime import managed_runtime
from singax.drawing.drawing import Drawing
from singax.inference.evaluation import phase_of
from singax.inference.task_metrics import TaskMetrics, all_metrics
from singax.inference.task_metrics.tables import metric_notes, metric_tables
from singax.job.job import loss_names
from singax.layers.label_units import units_note
from singax.prepare.heads import describe_calibration
from singax.profiling.profile import LayerProfile, layer_times
from singax.report import samples
from singax.report.curves import run_curves
from singax.report.eval_subset import EvalSubset, choose_subset
from singax.report.importance import importance_section, input_columns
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
from singax.report.mistakes import mistakes, supervised_outputs
from singax.report.run_view import RunView
from singax.report.style import COLOURS
from singax.runs.history import distinct_results

MAX_LAYERS_TIMED = 40
_TIMING_SECONDS = 0.5
_USUAL_TOKENS = 64


def title(run: RunView) -> str:
    """A run's heading: its job's name, or else its folder's."""
    return run.status.name or run.folder.location.rpartition("/")[2]


def state_badge(run: RunView) -> Markup:
    """A coloured label with the run's state, such as ``finished``."""
    return tag("span", run.status.state, class_=f"state {run.status.state}")


def summary_article(run: RunView) -> Markup:
    """A run's logged results, curves and net, which need neither its data nor a checkpoint."""
    result = run.status.result
    names = distinct_results(result.metrics if result else {}, run.status.losses)
    results = {f"{result.set} {name}": result.shown(name) for name in names if result}
    remark = note(f"The results are those logged at step {result.step:,}.") if result else None
    parts = [run_curves(run), run.attempt("the net", partial(_net_section, run))]
    return tag("article", _header(run, results), remark, _omissions(run), parts)


def full_article(run: RunView, *, curves: bool, rows: int, timing: bool) -> Markup:
    """All that a report shows of one run, with its model evaluated on up to ``rows`` rows.

    Args:
        curves: Whether to draw its training curves, which a comparison has already drawn.
        timing: Whether to time each layer.
    """
    model = run.attempt("the results", lambda: run.model)
    subset = run.attempt("the results", partial(choose_subset, run, rows)) if model else None
    measured = run.attempt("the metrics", partial(_results, subset)) if subset else None
    results, usual = measured or ({}, None)
    remark = _results_note(subset) if subset and results else None
    graph = run.attempt("the net", partial(_net_section, run))
    times = (
        run.attempt("the layers' times", partial(_timing_section, run, subset)) if timing else None
    )
    parts = [
        usual,
        run_curves(run) if curves else None,
        list(_output_sections(run, subset)) if model else None,
        tag("div", graph, times, class_="columns"),
        run.attempt("the job", partial(_job_section, run)),
    ]
    return tag("article", _header(run, results), remark, _omissions(run), parts)


@managed_runtime()
def _results(subset: EvalSubset) -> tuple[dict[str, str], Markup | None]:
    """The net's own results by name, and the section on the usual metrics of its task."""
    own, usual = all_metrics(subset.model, subset.dataset, phase_of(subset.name))
    results = distinct_results(own, loss_names(subset.model.job))
    shown = {f"{subset.name} {name}": number(value) for name, value in results.items()}
    return shown, _metrics_section(subset, usual) if usual else None


def _metrics_section(subset: EvalSubset, found: TaskMetrics) -> Markup:
    tables = [
        scrolling(
            table(
                headings,
                ([shortened(name, 32), *cells] for name, *cells in rows),
                range(1, len(headings)),
            )
        )
        for headings, rows in metric_tables(subset.name, found)
    ]
    notes = [*metric_notes(found), *describe_calibration(subset.model.stated_calibration)]
    return section("Metrics", note(" ".join(notes)), tag("div", tables, class_="beside"))


def _results_note(subset: EvalSubset) -> Markup:
    model = subset.model
    if model.checkpoint == "converted":
        weights = "the converted model"
    else:
        weights = f"the {model.checkpoint} checkpoint, step {model.step:,}"
    return note(f"The results are those of {weights}, on {subset}.")


def _header(run: RunView, results: Mapping[str, str]) -> Content:
    status = run.status
    facts, units = dict(results), units_note(results)
    if status.progress:
        facts["steps"] = status.progress
    tiles = [tag("div", tag("dt", name), tag("dd", value)) for name, value in facts.items()]
    return [
        tag("h1", title(run)),
        tag("p", state_badge(run), " ", tag("span", str(run), class_="note")),
        status.error and tag("p", status.error),
        tag("dl", tiles, class_="facts") if tiles else None,
        units and note(units),
    ]


def _omissions(run: RunView) -> Content:
    return [tag("p", tag("b", "Left out: "), line) for line in run.omissions()]


def _output_sections(run: RunView, subset: EvalSubset | None) -> Iterator[Content]:
    """Generated text for a language model, reconstructions for an autoencoder, or else mistakes."""
    model = run.model
    if samples.is_language_model(model):
        yield run.attempt("the samples", partial(samples.text_samples, model, subset))
        return
    if subset is None:
        return
    if model.net.graph.mixes_rows:
        run.omit("the mistakes", "the net mixes the rows of a batch")
        return
    targets = supervised_outputs(model)
    if node := samples.reconstruction_layer(model):
        yield run.attempt("the reconstructions", partial(samples.reconstructions, subset, node))
        targets = {name: pair for name, pair in targets.items() if name not in node.inputs}
    elif not targets:
        run.omit("the mistakes", "no output of the net is compared with one data field")
    for name, (edge, head) in targets.items():
        suffix = f": {name}" if len(targets) > 1 else ""
        yield run.attempt("the mistakes", partial(mistakes, subset, edge, head, suffix))
    if input_columns(model):
        yield run.attempt("the columns that matter", partial(importance_section, subset))


def _net_section(run: RunView) -> Markup:
    svg = Drawing(run.net, title(run), "train", None).to_svg()
    return section("Net", scrolling(tag("div", Markup(svg), class_="graph")))


def _timing_section(run: RunView, subset: EvalSubset | None) -> Markup:
    """Time each layer's forward and backward pass on this machine, and tabulate the slowest."""
    if not run.job.has_loss:
        raise InputError("the net has no loss, and so no training step")
    net = _at_usual_length(run.net, subset)
    layers = layer_times(net, run.job.train, _TIMING_SECONDS)

    def total_ms(layer: LayerProfile) -> float:
        return layer.forward_ms + layer.backward_ms

    total, longest = sum(map(total_ms, layers)) or 1, max(map(total_ms, layers)) or 1
    slowest = {layer.name for layer in sorted(layers, key=total_ms)[-MAX_LAYERS_TIMED:]}
    rows = [
        [
            tag("span", shortened(layer.name, 32), title=f"{layer.name} ({layer.type})"),
            _stacked_bar(layer.forward_ms / longest, layer.backward_ms / longest),
            f"{total_ms(layer) / total:.0%}",
            f"{layer.forward_ms:.3f}",
            f"{layer.backward_ms:.3f}",
        ]
        for layer in layers
        if layer.name in slowest
    ]
    tokens = f" of {net.length:,} tokens" if net.length else ""
    remark = (
        f"For a batch of {run.job.train.batch_size:,} rows{tokens}, with each layer run alone for a "
        f"moment on the machine that wrote this page: {total:.3g} ms in all."
    )
    if len(rows) < len(layers):
        remark += f" These are the slowest {len(rows)} of {len(layers):,}."
    if run.status.state == "running":
        remark += " The run was training meanwhile."
    passes = [
        [tag("span", "■\N{NO-BREAK SPACE}", style=f"color:{colour}"), f"{name} ms"]
        for name, colour in zip(("forward", "backward"), COLOURS, strict=False)
    ]
    times = table(["layer", "", "share", *passes], rows, range(2, 5))
    return section("Time by layer", note(remark), times)


def _at_usual_length(net: Net, subset: EvalSubset | None) -> Net:
    """A net of padded rows at their mean length, as its limit may be thousands of tokens."""
    if not net.length:
        return net
    length = round(subset.dataset.lengths.mean()) if subset else _USUAL_TOKENS
    return net.at_length(net.lengths.at_least(max(length, 1)))


def _stacked_bar(*shares: float) -> Markup:
    pairs = zip(shares, COLOURS, strict=False)
    parts = [tag("span", style=f"width:{share:.1%};background:{colour}") for share, colour in pairs]
    return tag("div", parts, class_="bar")


def _job_section(run: RunView) -> Markup:
    summary = tag("summary", "The job as it was trained, with every default")
    return section("Job", tag("details", summary, tag("pre", run.job.to_yaml())))
