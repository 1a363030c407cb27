import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml
from jax.sharding import Mesh, PartitionSpec
from small_jobs import ROOT, cli, cli_json, write

import singax
from singax.planner.collectives import bytes_sent
from singax.prepare import prepare

WIDE = """\
data: {train: {type: random, shape: [2048], classes: 4, rows: 16}}
net:
  - {name: fc1, type: dense, units: 2048}  # wide
  - relu
  - {name: logits, type: dense, units: 4}
  - softmax_loss
updater: sgd
train: {steps: 1, batch_size: 16}
"""


def test_bytes_are_counted_by_kind_group_and_trip():
    mesh = Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("a", "b"))

    def each(x):
        x = jax.lax.scan(lambda y, _: (jax.lax.psum(jnp.sin(y), "a"), None), x, length=5)[0]
        with jax.named_scope('y = f32[999] all-reduce(", body=%main'):
            return jax.lax.psum_scatter(jnp.cos(jax.lax.all_gather(x, ("a", "b"))), "b", tiled=True)

    split = PartitionSpec(("a", "b"))
    function = jax.shard_map(each, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    text = jax.jit(function).lower(jnp.ones(400)).compile().as_text()
    assert bytes_sent(text, 4) == {
        "all-reduce": 5 * 400,
        "all-gather": 3 * 400,
        "reduce-scatter": 800,
    }


@pytest.mark.parametrize(
    "groups",
    [
        "{{0,1},{2,3},{4,5},{6,7}}",
        "[4,2]<=[8]",
        "mesh['a'=4,'b'=2] {'b'}",
        "mesh['a'=8] {'a':(1)2}",
    ],
)
def test_each_spelling_of_groups_is_read(groups):
    line = f"  %s = (f32[10,2]{{1,0}}, bf16[10]{{0}}) all-reduce(%a, %b), replica_groups={groups}"
    assert bytes_sent(f"ENTRY %main (a: f32[]) -> f32[] {{\n{line}\n}}\n", 8) == {"all-reduce": 100}


@pytest.mark.optimized
@pytest.mark.slow
def test_alexnets_compiled_plan_sends_least_as_the_manual_shows(monkeypatch):
    monkeypatch.chdir(ROOT)
    done = cli("plan", "configs/alexnet.yaml", "--devices", "8", "--json")
    found = json.loads(done.stdout)
    by_feature = [name for name, partition in found["partitions"].items() if partition == "model"]
    assert by_feature == ["fc6", "fc7", "fc8"]
    data, model = (found["pure"][name]["compiled"]["bytes_sent"] for name in ("data", "model"))
    assert found["compiled"]["bytes_sent"] < min(data, model) / 4
    assert data == pytest.approx(found["pure"]["data"]["estimate"]["bytes_sent"], rel=1e-4)
    manual = (ROOT / "docs/planner.md").read_text()
    assert found["paste"] in manual and done.stderr.partition("\n\n")[0] in manual


def test_a_net_larger_than_this_machine_is_compiled_from_its_shapes():
    sizes = "--set", "net.fc1.units=8388608", "--set", "data.train.shape=[8192]"
    found = cli_json("plan", write("job.yaml", WIDE), "--devices", 4, "--memory", "200GiB", *sizes)
    weights = 4 * 8192 * 8388608
    assert weights / 4 <= found["compiled"]["memory"] <= 200 * 2**30 < weights
    assert found["pure"]["data"]["compiled"]["memory"] > weights


def test_the_compiled_program_has_the_last_word_on_memory(monkeypatch):
    from singax.planner import check

    job = write("job.yaml", WIDE.replace("units: 2048", "units: 2047"))
    sizes = {False: 2**31, True: 2**29}
    monkeypatch.setattr(
        check._PlanCompiler,
        "_compile",
        lambda _, j: check.CompiledCost(sizes[j.cluster.shard_state], {}),
    )
    result = cli("plan", job, "--devices", 4, "--memory", "1GiB")
    assert "shard_state: true" in result.stdout and "needs 2.0 GiB once compiled" in result.stderr
    result = cli("plan", job, "--devices", 4, "--memory", "256MiB")
    assert result.exit_code == 2 and "once compiled, the smallest needs 512.0 MiB" in result.stderr


def test_the_lines_to_paste_and_mesh_auto_give_the_same_job():
    paste = cli_json("plan", write("job.yaml", WIDE), "--devices", 8, "--no-compile")["paste"]
    *cluster, _, layer = paste.splitlines()
    assert layer.endswith("partition: model}  # in place of job.yaml:3")
    lines = WIDE.splitlines()
    lines[2] = layer
    pasted = prepare(singax.load_job(write("pasted.yaml", "\n".join(lines + cluster))))
    auto = prepare(singax.load_job("job.yaml", ["cluster.mesh=auto"]))
    assert pasted.placement.mesh.shape == {"stage": 1, "data": 1, "model": 8}
    assert auto.placement.mesh == pasted.placement.mesh
    assert auto.net.parameters["fc1.weight"].owner.partition == "model"


def test_where_the_uses_of_a_block_differ_the_whole_net_is_printed():
    job = yaml.safe_load(WIDE) | {"blocks": {"b": {"args": ["n"], "layers": ["relu"]}}}
    job["blocks"]["b"]["layers"].append({"type": "dense", "units": "$n"})
    job["net"][:3] = [{"type": "b", "n": 2048}, {"type": "b", "n": 5}]
    path = write("job.yaml", yaml.safe_dump(job))
    paste = yaml.safe_load(cli_json("plan", path, "--devices", 4, "--no-compile")["paste"])
    pasted = singax.load_job(job | paste)
    assert [node.name for node in pasted.net if node.partition] == ["b/dense"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--memory", "lots"], '--memory should be a size such as 16GiB, not "lots"'),
        (["--memory", "1MiB"], "no plan fits"),
        (["--set", "net.softmax_loss=null"], "the net has no loss"),
    ],
)
def test_what_cannot_be_planned_is_explained(words, cause):
    result = cli("plan", write("job.yaml", WIDE), "--devices", 4, *words)
    assert result.exit_code == 2 and cause in result.stderr
