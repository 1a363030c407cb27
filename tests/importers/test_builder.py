import pytest
from small_jobs import refusal

from singax.base.position import Position
from singax.importers.builder import InputCountError, NetBuilder, table
from singax.importers.layer_map import LayerMap, parse_target
from singax.layers import Dense
from singax.layers.layer import PHASES, Spec

X = Spec((8, 5), "float32")


def started(*source_names):
    builder = NetBuilder("caffe", source_names)
    builder.begin_phases(PHASES, ["x"])
    return builder


def test_names_are_legal_and_unique_and_generated_ones_avoid_the_sources():
    builder = started("fc", "fc_2", "flat")
    wanted = ["fc", "fc", "x", "x/scale", "conv:0"]
    assert list(map(builder.layer_name, wanted)) == ["fc", "fc_3", "x_2", "x_scale", "conv_0"]
    assert [builder.unique_name("flat") for _ in range(2)] == ["flat_2", "flat_3"]
    assert [builder.reusable_name("flat") for _ in range(2)] == ["flat_", "flat_"]


def test_entries_that_differ_between_phases_get_their_phases():
    builder = NetBuilder("caffe", [])
    for phases, rate in ((["train"], 0.5), (["validation", "test"], 0.1)):
        builder.begin_phases(phases, ["x"])
        builder.add("fc", table(None, type="dense", units=3, frozen=rate < 0.5), ["x"])
        builder.add("drop", table(None, type="dropout", rate=rate), ["fc"])
    entries = [merged.entry for merged in builder.merge_phases(ignored_keys=["frozen"])]
    assert [(entry["name"], entry.get("phases")) for entry in entries] == [
        ("fc", None),
        ("drop", ["train"]),
        ("drop", ["validation", "test"]),
    ]
    assert entries[0]["frozen"] is False


def test_mistakes_point_at_the_sources_line():
    builder, at = started(), Position("model.txt", 7)
    entry = builder.add("fc", table(None, type="dense", units=-1), ["x"], at)
    assert refusal(builder.infer, entry, [X], "test").startswith('model.txt:7: layer "fc"')
    with pytest.raises(InputCountError):
        builder.infer(builder.add("r", table(None, type="relu"), ["x", "x"]), [X, X], "test")


def test_a_repeated_layer_has_the_shapes_of_one_copy():
    builder = started()
    entry = builder.add("r", table(None, type="relu", repeat=2), ["x"])
    assert builder.infer(entry, [X], "test").signature.outputs[0].shape == X.shape


def test_defaults_are_dropped_from_an_entry():
    builder = started()
    options = table(None, type="dense", units=3, bias=True, whole_batch=False, params={"bias": {}})
    entry = builder.add("fc", options, ["x"])
    builder.infer(entry, [X], "test").drop_defaults()
    assert entry == {"name": "fc", "type": "dense", "units": 3, "from": ["x"]}


def test_the_first_mapped_key_wins_and_an_unused_one_is_refused():
    layer_map = LayerMap({"Mine": "relu", "act1": "{type: dense, units: 2}"})
    key, target = layer_map.find(["act1", "Mine"])
    options, layer_class = parse_target(target, "--map-layer")
    assert (key, options["units"], layer_class) == ("act1", "2", Dense)
    assert '"Mine"' in refusal(layer_map.check_all_used)
