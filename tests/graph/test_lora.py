"""Which layers `lora` adapts, and what it refuses."""

import re

import pytest
from small_jobs import refusal, write

import singax
from singax.graph.lora import adapters

JOB = """\
data: {train: {type: random, shape: [6], classes: 11, rows: 1}}
train: {steps: 1}
blocks:
  layer:
    layers:
      - {name: attention, type: attention, heads: 2}
      - {name: norm, type: layer_norm}
      - {name: up, type: dense, units: 8}
  model:
    layers:
      - {name: embed, type: embed, vocab: 11, units: 8}
      - {name: h, type: layer, repeat: 2}
      - {name: head, type: dense, units: 11HEAD}
net:
"""
TIED = ", params: {weight: {share: embed.weight, transpose: true}}"
ATTENTION = [f"attention.{name}_weight" for name in ("query", "key", "value", "output")]


def load(*entries, head=""):
    text = JOB.replace("HEAD", head) + "".join(f"  - {entry}\n" for entry in entries)
    return singax.load_job(write("job.yaml", text))


def in_both(*names):
    return [f"m/h/{index}/{name}" for index in (0, 1) for name in names]


@pytest.mark.parametrize(
    ("lora", "head", "expected"),
    [
        ("4", "", in_both(*ATTENTION, "up.weight")),
        ("4", TIED, in_both(*ATTENTION, "up.weight")),
        ("{targets: [query, value]}", "", in_both(ATTENTION[0], ATTENTION[2])),
        ("{targets: attention}", "", in_both(*ATTENTION)),
        ("{targets: [h/1/up, head]}", "", ["m/h/1/up.weight", "m/head.weight"]),
        ("{targets: '0/*.key'}", "", ["m/h/0/attention.key_weight"]),
    ],
)
def test_lora_adapts_its_targets_freezes_the_rest_and_is_stored(lora, head, expected):
    job = load(f"{{name: m, type: model, lora: {lora}}}", "{type: dense, units: 3}", head=head)
    assert list(adapters(job.net)) == expected
    assert [node.name for node in job.net if not node.frozen] == ["dense"]
    assert singax.load_job(job.to_dict()).net == job.net


def test_an_inner_entry_keeps_its_own_settings():
    job = load("{name: m, type: model, lora: {rank: 4, alpha: 8}}", head=", lora: 2")
    scales = {name: adapter.scale for name, adapter in adapters(job.net).items()}
    assert (scales["m/head.weight"], scales["m/h/0/up.weight"]) == (1, 2)


def test_layers_that_share_their_weights_share_their_adapters():
    job = load("{name: m, type: model, lora: 4}", "{name: twin, type: model, share: m, from: x}")
    assert job.net.by_name["twin/h/0/up"].lora == job.net.by_name["m/h/0/up"].lora
    assert all(name.startswith("m/") for name in adapters(job.net))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["{type: layer_norm, lora: 4}"], "lora has nothing to adapt"),
        (["{type: model, lora: {targets: [querry]}}"], 'did you mean "query"'),
        (["{type: model, lora: {targets: [norm]}}"], '"norm" is no dense or attention layer'),
        (["{type: model, lora: {targets: [head]}}"], "model/embed.weight, which is a tied weight"),
        (["{type: model, lora: 0}"], "lora should be greater than or equal to 1"),
        (["{type: model, lora: true}"], "whole number"),
        (["{type: model, lora: {r: 4}}"], '"r"'),
        (["{name: a, type: model}", "{type: model, share: a, lora: 4}"], "other lora settings"),
    ],
)
def test_mistakes_name_their_line(entries, message):
    error = refusal(load, *entries, head=TIED)
    assert re.search(rf"job.yaml:\d+: .*{re.escape(message)}", error, re.DOTALL)


def test_a_block_argument_called_lora_keeps_its_meaning():
    block = {"args": {"lora": 3}, "layers": [{"type": "dense", "units": "$lora"}]}
    data = {"train": {"type": "random", "shape": [6], "classes": 2}}
    job = singax.load_job(
        {
            "data": data,
            "blocks": {"b": block},
            "net": [{"type": "b", "lora": 5}],
            "train": {"steps": 1},
        }
    )
    (node,) = job.net
    assert (node.layer.units, node.lora, node.frozen) == (5, None, False)
