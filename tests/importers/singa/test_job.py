"""Dialects, updaters, intervals and clusters."""

import random
import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from singa_files import classifier, dense, layer, store, write_conf
from small_jobs import ROOT, cli, records, refusal, write

import singax
from singax.graph.variables import Parameter
from singax.importers.singa.layer_types import KINDS
from singax.layers.initializers import Constant

SPLIT = """
name: "small" train_steps: 9 test_steps: 2 test_frequency: 3 display_frequency: 1
checkpoint_frequency: 4
updater { base_learning_rate: 0.1 learning_rate_change_method: kStep gamma: 0.5
  learning_rate_change_frequency: 4 momentum: 0.9 }
neuralnet {
  layer { name: "prefetch" type: "kPrefetch"
    sublayers { name: "data" type: "kShardData" data_param { path: "rows" batchsize: 4 } }
    sublayers { name: "mnist" type: "kMnistImage" srclayers: "data" mnist_param { norm_a: 2 } }
    sublayers { name: "label" type: "kLabel" srclayers: "data" } }
  layer { name: "ip" type: "kInnerProduct" srclayers: "prefetch" datablob: "mnist"
    inner_product_param { num_output: 3 } partition_type: kLayerPartition
    param { name: "w" init_method: kUniform low: 0 learning_rate_multiplier: 2 } }
  layer { name: "loss" type: "kSoftmaxLoss" srclayers: "ip" srclayers: "prefetch" datablob: "label" }
}"""
NET = """
neuralnet {
  layer { name: "data" type: kShardData sharddata_conf { path: "rows" batchsize: 4 } }
  layer { name: "mnist" type: kMnist srclayers: "data" mnist_conf { norm_a: 2 } }
  layer { name: "label" type: kLabel srclayers: "data" }
  layer { name: "ip" type: kInnerProduct srclayers: "mnist" partition_dim: 1
    innerproduct_conf { num_output: 3 } param { name: "w" %s } }
  layer { name: "loss" type: kSoftmaxLoss srclayers: ["ip", "label"] }
}"""
WRAPPED = f"""
cluster {{ nworkers_per_group: 3 }}
model {{ name: "small" train_steps: 9 test_steps: 2 test_frequency: 3 display_frequency: 1
  checkpoint_frequency: 4 alg: kBackPropagation
  updater {{ base_lr: 0.1 lr_change: kStep step_conf {{ gamma: 0.5 change_freq: 4 }} momentum: 0.9 }}
  {NET % "init_method: kUniform low: 0 learning_rate_multiplier: 2"} }}"""
FLAT = f"""
name: "small" train_steps: 9 test_steps: 2 test_freq: 3 disp_freq: 1 checkpoint_freq: 4
train_one_batch {{ alg: kBP }} cluster {{ nworkers_per_group: 3 }}
updater {{ type: kSGD momentum: 0.9
  learning_rate {{ type: kStep base_lr: 0.1 step_conf {{ gamma: 0.5 change_freq: 4 }} }} }}
{NET % "init { type: kUniform low: 0 } lr_scale: 2"}"""


def job(*layers, **parts):
    return singax.load_job(write_conf(store([4]), *(layers or classifier()), **parts))


def test_the_three_dialects_give_one_job():
    flat = singax.load_job(write("flat.conf", FLAT))
    assert singax.load_job(write("wrapped.conf", WRAPPED)) == flat
    cluster = write("cluster.conf", "nworkers_per_group: 3")
    assert singax.load_job(write("model.conf", SPLIT), cluster=cluster) == flat
    train = flat.train
    assert (train.steps, train.batch_size, train.shuffle, train.wrap_around) == (9, 4, False, True)
    assert (train.test_every, train.test_first, train.eval_batches) == (3, 0, 2)
    assert (train.display_every, train.checkpoint_every) == (1, 4)
    assert "--cluster cluster.conf" in refusal(singax.load_job, cluster)


def test_a_translated_job_can_be_stored():
    flat = singax.load_job(write("flat.conf", FLAT))
    flat.save("job.yaml")
    assert singax.load_job("job.yaml") == flat


# Each updater by its definition: (g, rate, memory a, memory b) -> (step, a, b). delta is 0.1.
def sgd(g, rate, a, b):
    return 0.9 * a + rate * g, 0.9 * a + rate * g, b


def nesterov(g, rate, a, b):
    return 1.9 * (0.9 * a + rate * g) - 0.9 * a, 0.9 * a + rate * g, b


def adagrad(g, rate, a, b):
    return rate * g / np.sqrt(a + g**2 + 0.1), a + g**2, b


def rmsprop(g, rate, a, b):
    return rate * g / np.sqrt((a := 0.8 * a + 0.2 * g**2) + 0.1), a, b


def adadelta(g, rate, a, b):
    step = g * np.sqrt(b + 0.1) / np.sqrt((a := 0.9 * a + 0.1 * g**2) + 0.1)
    return rate * step, a, 0.9 * b + 0.1 * step**2


def adam(g, rate, a, b):
    a, b = 0.8 * a + 0.2 * g, 0.999 * b + 0.001 * g**2
    return rate * a / np.sqrt(b + 0.1), a, b


def adamax(g, rate, a, b):
    a, b = 0.9 * a + 0.1 * g, np.maximum(0.5 * b, abs(g)) + 0.1
    return rate * a / b, a, b


@pytest.mark.parametrize(
    ("text", "rule", "clips"),
    [
        ("type: kSGD", sgd, True),
        ("type: kNesterov", nesterov, True),
        ("type: kAdaGrad", adagrad, True),
        ("type: kRMSProp rmsprop_conf { rho: 0.8 }", rmsprop, True),
        ("type: kAdaDelta", adadelta, False),
        ("type: kAdam adam_conf { beta1: 0.8 }", adam, False),
        ("type: kAdamMax adammax_conf { beta2: 0.5 }", adamax, False),
    ],
)
def test_an_updater_matches_singas_definition(text, rule, clips):
    common = "momentum: 0.9 delta: 0.1 weight_decay: 0.2 clip_low: -0.3 clip_high: 0.6"
    updater = job(updater=f"{text} {common}").updater
    table = {"w": Parameter((3,), Constant(), lr_mult=2, decay_mult=0.5)}
    w, a, b, params = np.ones(3), 0, 0, {"w": jnp.ones(3)}
    state = updater.chain(0.0, table).init(params)
    for rate, g in zip([0.1, 0.03, 0.2], np.random.default_rng(0).normal(size=(3, 3)), strict=True):
        step, a, b = rule((g.clip(-0.3, 0.6) if clips else g) + 0.1 * w, 2 * rate, a, b)
        w = w - step
        updates, state = updater.chain(rate, table).update({"w": jnp.asarray(g)}, state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(params["w"], w, 1e-5)


t = np.arange(12)


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("kFixed", 2 + 0 * t),
        ("kStep step_conf { gamma: 0.5 change_freq: 5 }", 2 * 0.5 ** (t // 5)),
        ("kExponential exponential_conf { change_freq: 5 }", 2 / 2 ** (t / 5)),
        ("kLinear linear_conf { change_freq: 20 final_lr: 1 }", 2 - t / 20),
        ("kLinear linear_conf { change_freq: 8 final_lr: 1 }", 2 - t / 8),
        ("kLinear linear_conf { change_freq: 4 final_lr: 1 }", (2 - t / 4).clip(0)),
        ("kInverse inverse_conf { gamma: 0.1 pow: 0.75 }", 2 * (1 + 0.1 * t) ** -0.75),
        ("kInverseT inverset_conf { final_lr: 4 }", 2 / (1 + t / 4)),
        (
            "kFixedStep fixedstep_conf { step: [2, 4, 9] step_lr: [0, 5, 1] }",
            [0] * 4 + [5] * 5 + [1] * 3,
        ),
    ],
)
def test_a_rate_changes_as_singas_does_in_the_steps_of_one_group(text, expected, groups):
    rate = f"learning_rate {{ base_lr: 2 type: {text} }}"
    found = job(updater=rate, steps=12, top=f"cluster {{ nworker_groups: {groups} }}")
    assert found.train.steps == 12 * groups
    rates = [found.updater.schedule(found.updater.lr, k * groups, 12 * groups) for k in range(12)]
    np.testing.assert_allclose(rates, expected, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"updater": "type: kRMSProp"}, "needs rmsprop_conf"),
        ({"updater": "type: kAdaMax"}, 'did you mean "kAdamMax"'),
        ({"updater": 'type: kUserUpdater user_type: "Mine"'}, "is C++ code"),
        ({"updater": "learning_rate { type: kStep }"}, "needs change_freq in step_conf"),
        ({"updater": "momentum: 1.5"}, "momentum"),
        ({"updater": "base_lr: 1 learning_rate { base_lr: 2 }"}, "say the same thing"),
        ({"alg": 'kUserAlg user_alg: "Mine"'}, "is C++ code"),
        ({"top": "cluster { nworkers_per_group: 0 }"}, "should be 1 or more"),
        ({"top": "cluster { nserver_groups: 2 }"}, "needs a worker group"),
        ({"top": "trian_steps: 3"}, 'did you mean "train_steps"'),
    ],
)
def test_a_mistake_in_a_job_is_named_once_at_its_line(parts, expected):
    with pytest.raises(singax.InputError) as caught:
        job(**parts)
    (problem,) = caught.value.problems
    assert expected in str(problem) and problem.position.line == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        (
            "nworkers_per_group: 4 nservers_per_group: 2 server_worker_separate: true",
            {"mesh": {"data": 4}},
        ),
        ("nworkers_per_group: 4 nservers_per_group: 4", {"mesh": {"data": 4}, "shard_state": True}),
        ("nworker_groups: 3 server_worker_separate: true", {"worker_groups": 3}),
        (
            "nworker_groups: 2 nserver_groups: 2 sync_freq: 5",
            {"worker_groups": 2, "server_groups": 2, "sync_every": 10},
        ),
    ],
    ids=["alone", "sandblaster", "allreduce", "downpour", "hogwild"],
)
def test_each_framework_maps_to_our_cluster(text, expected):
    assert job(top=f"cluster {{ {text} }}").cluster.model_dump(exclude_defaults=True) == expected


def test_partition_dim_and_location_place_the_layers():
    found = job(
        dense("a", "data", 4),
        layer("b", "kReLU", "a", "partition_dim: -1"),
        dense("ip", "b", 4)[:-1] + "partition_dim: 0 location: 1 }",
        layer("loss", "kSoftmaxLoss", "ip data"),
        net="partition_dim: 1",
        top="cluster { nworkers_per_group: 4 }",
    )
    placed = [(node.partition, node.stage) for node in found.net.nodes[:3]]
    assert placed == [("model", None), ("none", None), ("data", 1)]
    assert found.cluster.mesh.model_dump() == {"data": 1, "model": 2, "stage": 2}


def test_what_has_no_effect_is_reported(caplog):
    caplog.set_level("INFO", "singax")
    job(
        top='gpu: 0 test_freq: 5 cluster { workspace: "w" }', updater="type: kAdaGrad momentum: 0.5"
    )
    for name in ("gpu", "test_freq", "workspace", "momentum"):
        assert f"job.conf:1: {name}: " in caplog.text


@pytest.mark.slow
def test_any_damage_to_a_job_gives_a_job_or_a_refusal():
    machine = [
        layer("v", "kRBMVis", "data h", "rbm_conf { hdim: 2 }", "w b"),
        layer("h", "kRBMHid", "v", 'rbm_conf { hdim: 2 } param { share_from: "w" } param { }'),
    ]
    texts = [
        SPLIT,
        WRAPPED,
        FLAT,
        write_conf(store([4], 'mean_file: "m"'), *machine, alg="kCD").read_text(),
    ]
    others = [
        *re.findall(r'\bk[A-Z]\w+|"\w+"', " ".join(texts)),
        "kGRU",
        "kCharRNN",
        "kSlice",
        '""',
    ]
    chance, outcomes = random.Random(0), set()
    for _ in range(150):
        words = chance.choice(texts).split()
        for _ in range(chance.randint(1, 2)):
            at = chance.choice([i for i, word in enumerate(words) if word.endswith(":")])
            if chance.random() < 0.3:
                del words[at : at + 2]
            elif re.fullmatch(r"[\d.]+", words[at + 1]):
                words[at + 1] = chance.choice(["0", "-1", "1", "2147483647", "1e30"])
            else:
                words[at + 1] = chance.choice(others)
        try:
            outcomes.add(type(singax.load_job(write("job.conf", " ".join(words)))))
        except singax.InputError:
            outcomes.add(singax.InputError)
    assert outcomes == {singax.Job, singax.InputError}


def test_the_manuals_example_runs():
    text = (ROOT / "docs/singa.md").read_text()
    (conf,), (commands,) = (
        re.findall(rf"```{k}\n(.*?)```", text, re.S) for k in ("protobuf", "sh")
    )
    write("job.conf", conf)
    write("train.csv", "0,1,0\n1,0,1\n0,2,1\n1,1,2\n")
    for line in commands.splitlines():
        assert cli(*line.partition("#")[0].split()[1:]).exit_code == 0, line
    assert records("runs/small", "train")[-1]["metrics"]["accuracy"] == 1
    assert singax.load_job("converted").net == singax.load_job("job.conf").net
    assert [name for name in KINDS if f"`{name}`" not in text] == [
        "kProtoRecord",
        "kCSVRecord",
        "kMnistImage",
    ]


def test_the_first_rbms_blocks_are_read():
    visible = 'rbmvis_conf { num_output: 2 } param { name: "w" } param { }'
    hidden = 'rbmhid_conf { hid_dim: 2 } param { share_from: "w" } param { }'
    machine = layer("v", "kRBMVis", "data h", visible), layer("h", "kRBMHid", "v", hidden)
    job = singax.load_job(write_conf(store([4]), *machine, alg="kCD"))
    assert job.net.by_name["h"].layer.units == 2
