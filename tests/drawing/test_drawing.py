import itertools
import json
import random
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from small_jobs import ROOT, cli, write, write_job

import singax
from singax.drawing.drawing import Drawing, draw
from singax.drawing.layout import Figure, arrange
from singax.drawing.svg import PARTITION_COLOURS

SVG = "{http://www.w3.org/2000/svg}"


def job_of(layers, **sections):
    data = {"train": {"type": "random", "shape": [4], "rows": 1}}
    return singax.load_job({"data": data, "net": layers, "train": {"steps": 1}} | sections)


def texts(svg, tag="text"):
    return [" ".join(e.itertext()) for e in ElementTree.fromstring(svg).iter(SVG + tag)]


def links(graph):
    return {(link["source"], link["target"]) for link in graph["links"]}


def example(name, **fields):
    net = singax.compile(singax.load_job(ROOT / f"configs/{name}.yaml"), fields or None)
    return lambda depth=None: Drawing(net, name, "train", depth)


def test_the_json_has_each_layer_with_its_shape_partition_and_inputs():
    assert cli("draw", write_job(), "--output", "a.JSON", "--set", "net.fc1.partition=model").stdout
    graph = json.loads(Path("a.JSON").read_text())
    nodes = {node["id"]: node for node in graph["nodes"]}
    assert list(nodes) == ["x", "y", "fc1", "tanh", "dropout", "logits", "loss", "accuracy"]
    assert (nodes["fc1"]["shapes"], nodes["fc1"]["parameters"]) == ([[8]], 4 * 8 + 8)
    assert [nodes[name]["partition"] for name in ("tanh", "logits")] == ["model", "data"]
    assert len(links(graph)) == 8 and {("x", "fc1"), ("y", "loss")} < links(graph)


def test_folding_keeps_every_parameter_and_the_wires_between_blocks():
    resnet = example("resnet20")
    for depth in range(5):
        assert sum(n.get("parameters", 0) for n in resnet(depth).to_dict()["nodes"]) == 272_474
    assert ("stage1", "stage2") in links(resnet(0).to_dict())
    assert {("stage1/2", "stage2/shortcut"), ("stage1/2", "stage2/down")} < links(
        resnet(1).to_dict()
    )
    assert resnet().to_svg() == resnet(1).to_svg()


def test_the_manuals_picture_is_todays():
    picture = example("siamese", x=(28, 28, 1), x2=(28, 28, 1), y=())().to_svg()
    assert "tied to left/conv1" in texts(picture)
    assert picture == (ROOT / "docs/images/siamese.svg").read_text("utf-8")


def test_a_block_that_another_layer_interrupts_is_folded_in_parts():
    names = ["a/1", "a/2", "between", "a/3", "a/4"]
    graph = draw(job_of([{"name": name, "type": "relu"} for name in names]), depth=0).to_dict()
    assert links(graph) == {("x", "a"), ("a", "between"), ("between", "a (2)")}


def test_partitions_and_stages_have_colours_and_a_legend():
    layers = [{"type": "dense", "units": 2, "partition": p} for p in ("data", "model", "none")]
    svg = draw(job_of([*layers, {"type": "relu", "stage": 3}])).to_svg()
    legend = ["split by batch", "split by feature", "not split", "stage 0", "stage 3"]
    assert texts(svg)[-5:] == legend
    assert all(svg.count(PARTITION_COLOURS[layer["partition"]][1]) == 2 for layer in layers)


def test_names_stay_text():
    name = "<script>&\"'</svg>]]>"
    svg = draw(job_of([{"name": name, "type": "relu"}], name=f"{name}\x01")).to_svg()
    tags = {element.tag.removeprefix(SVG) for element in ElementTree.fromstring(svg).iter()}
    assert tags == {"svg", "title", "g", "rect", "path", "text", "tspan"}
    assert f"{name} " in texts(svg) and name in texts(svg, "tspan")


@pytest.mark.parametrize("seed", range(20))
def test_figures_never_overlap_and_every_wire_goes_down_from_its_source(seed):
    chance, figures = random.Random(seed), []
    for i in range(chance.choice([5, 30, 120])):
        near = range(max(i - 3, 0), i)
        inputs = chance.sample(near, min(i, chance.choice([0, 1, 1, 1, 1, 2])))
        inputs += [chance.randrange(i)] if i and chance.random() < 0.2 else []
        size = chance.randint(20, 200), chance.randint(20, 60)
        figures.append(Figure(*size, dict.fromkeys(map(str, inputs)), {str(i): 0}))
    whole = arrange(figures, [])
    boxes = [(x, y, x + part.width, y + part.height) for (x, y), part in whole.parts]
    for a, b in itertools.combinations(boxes, 2):
        assert a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1]
    assert all(-1e-6 < box[0] < box[2] < whole.width + 1e-6 for box in boxes)
    tips = [wire.points[-1] for wire in whole.wires if wire.arrives]
    for figure, (left, top, right, _) in zip(figures, boxes, strict=True):
        assert sum(left < x < right and y == top for x, y in tips) == len(figure.inlets)
    assert all(a[1] <= b[1] for wire in whole.wires for a, b in itertools.pairwise(wire.points))


def test_a_thousand_layers_with_long_skips_give_a_picture_of_linear_size():
    down = [{"name": f"d{i}", "type": "relu"} for i in range(500)]
    up = [
        {"name": f"u{i}", "type": "add", "from": [f"u{i - 1}" if i else "d499", f"d{499 - i}"]}
        for i in range(500)
    ]
    svg = draw(job_of(down + up)).to_svg()
    assert len(re.findall("<title>", svg)) == 1002 and len(svg) < 1000 * 1000


def test_a_notebook_shows_a_job_and_a_net():
    job = singax.load_job(write_job())
    for shown in (job, singax.compile(job), singax.draw(job)):
        assert "fc1; dense" in texts(shown._repr_svg_(), "title")


def test_the_default_file_and_the_ones_that_are_refused():
    assert cli("draw", write_job()).stdout == "wrote job.svg\n"
    job = write("job.json", json.dumps(singax.load_job("job.yaml").to_dict()))
    for output, cause in [
        ("a.png", ".svg or .json"),
        (job, "job itself"),
        ("no/a.svg", "cannot write"),
    ]:
        result = cli("draw", job, "--output", output)
        assert result.exit_code == 2 and cause in result.stderr
