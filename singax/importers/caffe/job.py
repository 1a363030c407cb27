"""The Caffe importer's entry points: a net, or a solver with its nets, to a job document."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from singax.base.errors import InputError, Problems, suggest
from singax.base.position import Position
from singax.importers.builder import table
from singax.importers.caffe.data import DataFeed, data_section, read_feed
from singax.importers.caffe.net import translate_net
from singax.importers.caffe.prototxt import NetDefinition, NetState, is_data, read_net
from singax.importers.caffe.schema import SCHEMA
from singax.importers.caffe.solver import read_solver
from singax.importers.caffe.translator import PhaseNet
from singax.importers.inputs import resolve_data
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest, Shape
from singax.job.document import Table
from singax.layers.layer import Phase

_DEFAULT_EPOCHS = 10

Layers = Sequence[Message]


def translate_net_file(request: ImportRequest, problems: Problems) -> Table:
    """Translate a net's prototxt to a job, with default training settings."""
    message = SCHEMA.read_text(request.file, "NetParameter", problems)
    net = read_net(message, request, problems)
    training, testing = (
        _select_layers(net, state, request) for state in (NetState("TRAIN"), NetState("TEST"))
    )
    train = table(message.position, epochs=_DEFAULT_EPOCHS)
    document = _translate_job(net, training, {"test": testing}, train, request, problems)
    if request.training:
        request.note(f"without a solver, the defaults are Adam and {_DEFAULT_EPOCHS} epochs")
    return document


def translate_solver_file(request: ImportRequest, problems: Problems) -> Table:
    """Translate a solver's prototxt, and the nets that it names, to a job."""
    if (solver := read_solver(request, problems)) is None:
        return Table()
    messages = {id(solver_net.net): solver_net.net for solver_net in (solver.net, *solver.tests)}
    nets = {key: read_net(message, request, problems) for key, message in messages.items()}
    net, tests = nets[id(solver.net.net)], dict[str, Layers]()
    for number, solver_net in enumerate(solver.tests):
        name = "-".join(solver_net.state.stages)
        name = f"test{number}" if name in ("", "train", "validation", "type", *tests) else name
        tests[name] = _select_layers(nets[id(solver_net.net)], solver_net.state, request)
    training = _select_layers(net, solver.net.state, request)
    document = _translate_job(net, training, tests, solver.train, request, problems)
    document.position = solver.train.position
    document.put("updater", solver.updater, solver.updater.position)
    if solver.weights:
        solver.train["init_from"] = table(solver.train.position, path=list(solver.weights))
    return document


def _select_layers(net: NetDefinition, state: NetState, request: ImportRequest) -> Layers:
    """The layers of a net in a state, to which ``--stage`` and ``--level`` are applied."""
    level = state.level if request.level is None else request.level
    return net.select(replace(state, level=level, stages=(*state.stages, *request.stages)))


def _translate_job(
    net: NetDefinition,
    training: Layers,
    tests: Mapping[str, Layers],
    train: Table,
    request: ImportRequest,
    problems: Problems,
) -> Table:
    """The job document for a net's training layers and its test nets' layers by name.

    The batch sizes are added to ``train`` in place.
    """

    _check_stages(net, request, problems)
    training, testing, tests = _with_data_layers(
        training, _tests_like_first(tests, request), request
    )
    data_problems = Problems()
    feed = read_feed(_data_layers(training, request), request, data_problems)
    read = {
        name: read_feed(_data_layers(layers, request), request, data_problems)
        for name, layers in tests.items()
    }
    test_feeds = {name: one for name, one in read.items() if one}
    data = shapes = None
    if feed and not data_problems.found:
        data, shapes = resolve_data(
            data_section(feed, test_feeds, request, data_problems), request, data_problems
        )
    test_feed = next(iter(test_feeds.values()), feed)
    phase_nets: dict[Phase, PhaseNet] = {
        "train": _phase_net(training, shapes, feed),
        "test": _phase_net(testing, shapes, test_feed),
    }
    problems.found += data_problems.found
    translated = translate_net(phase_nets, request, problems)
    if feed and test_feed:
        _add_batch_settings(train, feed, test_feed)
    elif not problems.found:
        raise InputError("the net has no input or data layer", train.position)
    name = net.name.strip() or None
    parts = {"data": data, "net": translated.entries, "train": train, "origin": translated.origin}
    return table(train.position, name=name, **parts)


def _data_layers(layers: Layers, request: ImportRequest) -> list[Message]:
    return [layer for layer in layers if is_data(layer, request)]


def _with_data_layers(
    training: Layers, tests: Mapping[str, Layers], request: ImportRequest
) -> tuple[Layers, Layers, Mapping[str, Layers]]:
    """If only one of Caffe's TRAIN and TEST phases has data layers, let both use them.

    Returns:
        The training layers, the test phase's layers, and the test nets that have data to run on.
    """
    testing = next(iter(tests.values()), training)
    train_data, test_data = _data_layers(training, request), _data_layers(testing, request)
    if test_data and not train_data:
        request.note("the net has data only in its TEST phase, which stands for both")
        return testing, testing, tests
    if train_data and not test_data:
        request.note("no data layer is in the TEST phase; --stage or --level may choose one")
        return training, [*train_data, *testing], {}
    return training, testing, tests


def _check_stages(net: NetDefinition, request: ImportRequest, problems: Problems) -> None:
    rules = [rule for layer in net.layers for rule in (*layer.include, *layer.exclude)]
    known = {stage for rule in rules for stage in (*rule.stage, *rule.not_stage)}
    for stage in set(request.stages) - known:
        message = f'no rule of the net names the stage "{stage}"'
        problems.add(message, Position("--stage"), hint=suggest(stage, known))


def _tests_like_first(tests: Mapping[str, Layers], request: ImportRequest) -> dict[str, Layers]:
    """The test nets that differ from the first only in data. A job has one test net."""
    computing = {
        name: [layer.content() for layer in layers if not is_data(layer, request)]
        for name, layers in tests.items()
    }
    kept = {
        name: tests[name] for name in tests if computing[name] == next(iter(computing.values()))
    }
    for name in sorted(tests.keys() - kept.keys()):
        request.note(f'the test net "{name}" is not run: its layers differ from the first one\'s')
    return kept


def _phase_net(
    layers: Layers, shapes: Mapping[str, Shape] | None, feed: DataFeed | None
) -> PhaseNet:
    if shapes is None or feed is None:
        return PhaseNet(layers, None)
    return PhaseNet(
        layers, {k: (feed.batch_size, *row) for k, row in shapes.items()}, feed.single_row
    )


def _add_batch_settings(train: Table, feed: DataFeed, test_feed: DataFeed) -> None:
    train.put("batch_size", feed.batch_size * train.get("accumulate", 1), feed.position)
    if test_feed.batch_size != feed.batch_size:
        train.put("eval_batch_size", test_feed.batch_size, test_feed.position)
    if feed.source or "epochs" not in train:  # a deploy file alone does not say whether to shuffle
        train.put("shuffle", feed.shuffle, feed.position)
        train.put("wrap_around", True, feed.position)
