"""A Caffe net, or a solver with its nets, as a whole job."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from singax.base.errors import InputError, Problems, suggest
from singax.base.position import Position
from singax.importers.caffe.data import Feed, job_inputs, read_feed
from singax.importers.caffe.description import Description, State, is_data, read_net
from singax.importers.caffe.net import Variant, translate_net
from singax.importers.caffe.schema import SCHEMA
from singax.importers.caffe.solver import read_solver
from singax.importers.inputs import settle_inputs
from singax.importers.message import Message
from singax.importers.translation import Reading, Shape, table
from singax.job.document import Table
from singax.layers.layer import Phase

_EPOCHS = 10

Layers = Sequence[Message]


def translate_net_file(reading: Reading, problems: Problems) -> Table:
    """Without a solver, the updater is our default one."""
    message = SCHEMA.read_text(reading.file, "NetParameter", problems)
    net = read_net(message, reading, problems)
    training, testing = (
        _selected(net, state, reading) for state in (State("TRAIN"), State("TEST"))
    )
    train = table(message.position, epochs=_EPOCHS)
    document = _job(net, training, {"test": testing}, train, reading, problems)
    if reading.training:
        reading.note(f"without a solver, the defaults are Adam and {_EPOCHS} epochs")
    return document


def translate_solver_file(reading: Reading, problems: Problems) -> Table:
    if (solver := read_solver(reading, problems)) is None:
        return Table()
    messages = {id(trial.net): trial.net for trial in (solver.net, *solver.tests)}
    nets = {key: read_net(message, reading, problems) for key, message in messages.items()}
    net, tests = nets[id(solver.net.net)], dict[str, Layers]()
    for number, trial in enumerate(solver.tests):
        name = "-".join(trial.state.stages)
        name = f"test{number}" if name in ("", "train", "validation", "type", *tests) else name
        tests[name] = _selected(nets[id(trial.net)], trial.state, reading)
    training = _selected(net, solver.net.state, reading)
    document = _job(net, training, tests, solver.train, reading, problems)
    document.position = solver.train.position
    document.put("updater", solver.updater, solver.updater.position)
    if solver.weights:
        solver.train["init_from"] = table(solver.train.position, path=list(solver.weights))
    return document


def _selected(net: Description, state: State, reading: Reading) -> Layers:
    level = state.level if reading.level is None else reading.level
    return net.select(replace(state, level=level, stages=(*state.stages, *reading.stages)))


def _job(
    net: Description,
    training: Layers,
    tests: Mapping[str, Layers],
    train: Table,
    reading: Reading,
    problems: Problems,
) -> Table:
    def data_layers(layers: Layers) -> list[Message]:
        return [layer for layer in layers if is_data(layer, reading)]

    _check_stages(net, reading, problems)
    tests = _alike(tests, reading)
    testing = next(iter(tests.values()), training)
    if not data_layers(training) and data_layers(testing):
        reading.note("the net has data only in its TEST phase, which stands for both")
        training = testing
    elif data_layers(training) and not data_layers(testing):
        reading.note("no data layer is in the TEST phase; --stage or --level may choose one")
        testing, tests = [*data_layers(training), *testing], {}
    found = Problems()
    feed = read_feed(data_layers(training), reading, found)
    read = {name: read_feed(data_layers(layers), reading, found) for name, layers in tests.items()}
    fed = {name: one for name, one in read.items() if one}
    data = shapes = None
    if feed and not found.found:
        data, shapes = settle_inputs(job_inputs(feed, fed, reading, found), reading, found)
    test_feed = next(iter(fed.values()), feed)
    variants: dict[Phase, Variant] = {
        "train": _variant(training, shapes, feed),
        "test": _variant(testing, shapes, test_feed),
    }
    problems.found += found.found
    translated = translate_net(variants, reading, problems)
    if feed and test_feed:
        _add_batches(train, feed, test_feed)
    elif not problems.found:
        raise InputError("the net has no input or data layer", train.position)
    name = net.name.strip() or None
    parts = {"data": data, "net": translated.entries, "train": train, "origin": translated.origin}
    return table(train.position, name=name, **parts)


def _check_stages(net: Description, reading: Reading, problems: Problems) -> None:
    rules = [rule for layer in net.layers for rule in (*layer.include, *layer.exclude)]
    known = {stage for rule in rules for stage in (*rule.stage, *rule.not_stage)}
    for stage in set(reading.stages) - known:
        message = f'no rule of the net names the stage "{stage}"'
        problems.add(message, Position("--stage"), hint=suggest(stage, known))


def _alike(tests: Mapping[str, Layers], reading: Reading) -> dict[str, Layers]:
    """A job has one test net, so only those that differ in their data alone can stay."""
    computing = {
        name: [layer.content() for layer in layers if not is_data(layer, reading)]
        for name, layers in tests.items()
    }
    kept = {
        name: tests[name] for name in tests if computing[name] == next(iter(computing.values()))
    }
    for name in sorted(tests.keys() - kept.keys()):
        reading.note(f'the test net "{name}" is not run: its layers differ from the first one\'s')
    return kept


def _variant(layers: Layers, shapes: Mapping[str, Shape] | None, feed: Feed | None) -> Variant:
    if shapes is None or feed is None:
        return Variant(layers, None)
    return Variant(layers, {k: (feed.batch_size, *row) for k, row in shapes.items()}, feed.whole)


def _add_batches(train: Table, feed: Feed, test_feed: Feed) -> None:
    train.put("batch_size", feed.batch_size * train.get("accumulate", 1), feed.position)
    if test_feed.batch_size != feed.batch_size:
        train.put("eval_batch_size", test_feed.batch_size, test_feed.position)
    if feed.source or "epochs" not in train:  # a deploy file alone says nothing of an order
        train.put("shuffle", feed.shuffle, feed.position)
        train.put("wrap_around", True, feed.position)
