import itertools
import random
from dataclasses import replace

import pytest
from small_jobs import ROOT, refusal

import singax
from singax.prepare.plan import job_planner, plan_job
from singax.sharding.costs import CostModel, profile_layers

ALEXNET = ROOT / "configs/alexnet.yaml"


def make(layers, shape=(64,), batch=32, **sections):
    data = {"train": {"type": "random", "shape": list(shape), "rows": 1}}
    content = {"data": data, "net": [*layers, {"type": "dense", "units": 1}, "mse_loss"]}
    job = singax.load_job(content | {"train": {"steps": 1, "batch_size": batch}} | sections)
    return job, singax.compile(job)


def dense(name, units, **keys):
    return {"name": name, "type": "dense", "units": units, **keys}


def by_feature(plan):
    return [name for name, partition in plan.partitions.items() if partition == "model"]


@pytest.fixture(scope="module")
def alexnet():
    job = singax.load_job(ALEXNET, ["data.train.rows=1"])
    return job_planner(job, singax.compile(job), 8)


def test_alexnet_has_its_convolutions_split_by_batch_and_its_dense_layers_by_feature(alexnet):
    plan = alexnet.best()
    assert (plan.data, plan.model, plan.shard_state) == (1, 8, False)
    assert by_feature(plan) == ["fc6", "fc7", "fc8"]
    # By hand: a ring all-reduce of the convolutions' 2,469,696 weights, and each dense layer's
    # input gathered, and its gradient scattered. Either sends 2 * 7/8 * 4 bytes a value.
    assert plan.cost.sent == pytest.approx(7 * (2_469_696 + 128 * (9216 + 4096 + 4096)), rel=1e-5)
    assert alexnet.pure("data").cost.sent == 7 * 61_100_840
    assert plan.cost.sent < alexnet.pure("model").cost.sent


def test_a_large_batch_on_a_small_net_is_plain_data_parallel():
    plan = plan_job(*make([dense("a", 64)], batch=4096), 8)
    assert (plan.data, plan.model, plan.shard_state, by_feature(plan)) == (8, 1, False, [])


@pytest.mark.parametrize("seed", range(6))
def test_no_assignment_on_any_mesh_is_faster_than_the_plan(seed):
    draw, layers = random.Random(seed), []
    for i in range(5):
        sources = ["x", *(layer["name"] for layer in layers)]
        if i > 1 and draw.random() < 0.6:
            layers.append({"name": f"j{i}", "type": "concat", "from": draw.sample(sources, 2)})
        layers.append(dense(f"d{i}", draw.choice([64, 512, 4096])))
    job, net = make(layers, shape=[512], batch=256)
    profiles, times = profile_layers(net, 1), []
    free = [profile.node.name for profile in profiles if profile.width > 1]
    for model, picks in itertools.product(
        [1, 2, 4], itertools.product(["data", "model"], repeat=len(free))
    ):
        devices, given = (
            CostModel(4 // model, model, 256, 2, False),
            dict(zip(free, picks, strict=True)),
        )
        seconds = 0
        for profile in profiles:
            above = [given[name] for name in profile.node.inputs if name in given]
            given.setdefault(profile.node.name, above[0] if above and not profile.width else "data")
            inputs = [given.get(name, "data") for name in profile.node.inputs]
            seconds += devices.cost(profile, given[profile.node.name], inputs).seconds
        times.append(seconds)
    assert plan_job(job, net, 4).cost.seconds == pytest.approx(min(times))


def test_given_partitions_stay_and_limit_the_mesh():
    layers = [dense("a", 4096, partition="data"), dense("b", 4098, partition="model")]
    job, net = make([*layers, dense("c", 8, partition="none"), dense("d", 8192)], shape=[4096])
    plan = plan_job(job, net, 8)
    assert [plan.partitions[name] for name in "abc"] == ["data", "model", "none"]
    assert plan.model == 2
    assert plan.applied(job.net).nodes[:3] == job.net.nodes[:3]


def test_layers_that_share_parameters_are_split_alike_in_every_phase():
    layers = [
        dense("a", 2048),
        dense("b", 2048, share="a"),
        dense("c", 2048, share="a", phases="test"),
        dense("d", 2048, params={"weight": {"share": "a.weight", "transpose": True}}),
    ]
    assert by_feature(plan_job(*make(layers, shape=[2048]), 4)) == list("abdc")
    layers[1]["partition"] = "data"
    assert by_feature(plan_job(*make(layers, shape=[2048]), 4)) == []


def test_what_does_not_divide_is_not_split():
    plan = plan_job(*make([dense("odd", 4099), dense("even", 4096)], shape=[4096], batch=8), 4)
    assert by_feature(plan) == ["even"]
    message = refusal(plan_job, *make([dense("a", 7, partition="model")], batch=6), 4)
    assert "4 devices" in message and "6 rows" in message and "at most 7" in message


def test_less_memory_buys_slower_plans_until_none_fits():
    job, net = make([dense("a", 1024, repeat=6)], shape=[1024], batch=2048, updater="adam")
    free = plan_job(job, net, 8)
    tight = plan_job(job, net, 8, int(free.cost.memory))
    assert tight.cost.memory <= 0.7 * free.cost.memory and tight.cost.seconds > free.cost.seconds
    message = refusal(plan_job, job, net, 8, 2**20)
    assert "no plan fits" in message and "each of 8 devices" in message and "1.0 MiB" in message


def test_weights_that_cannot_be_split_by_feature_are_sharded():
    job, net = make([dense("a", 4099)], shape=[4096], updater="adam")
    weights = 4 * 4096 * 4099
    assert plan_job(job, net, 8).cost.memory == pytest.approx(4 * weights, rel=0.01)
    assert plan_job(job, net, 8, 2 * weights).shard_state
    job = replace(job, cluster=job.cluster.model_copy(update={"shard_state": True}))
    assert plan_job(job, net, 8).shard_state


def test_stages_get_equal_shares_of_the_devices():
    job, net = make([dense("a", 2048), dense("b", 2048, stage=1)], shape=[2048])
    plan = plan_job(job, net, 8)
    assert (plan.stage, plan.data * plan.model) == (2, 4)
    assert [choice.layer.stage for choice in plan.layers[:2]] == [0, 1]
    assert plan_job(job, net, 1).stage == 1


@pytest.mark.slow
def test_the_work_grows_linearly_with_the_layers(monkeypatch):
    block = [dense("a", 2048), "relu", {"type": "add", "from": ["relu", "input"]}]
    counts, cost = [], CostModel.cost
    monkeypatch.setattr(CostModel, "cost", lambda *given: counts.append(1) or cost(*given))
    for repeat in (30, 300):
        counts.clear()
        plan_job(*make([{"type": "b", "repeat": repeat}], [2048], blocks={"b": block}), 8)
        assert len(counts) < 30 * 3 * repeat
