import numpy as np
import pytest
from small_jobs import (
    arrays,
    assert_close,
    assert_same_run,
    blobs,
    cli,
    cli_json,
    last_weights,
    refusal,
    slow,
    train,
    write,
)

import singax
from singax.prepare import prepare

JOB = """
data: {train: {type: random, shape: [4], classes: 3, rows: 16}}
blocks:
  layer: [{name: fc, type: dense, units: 4}, tanh]
net:
  - {name: h, type: layer, repeat: 2}
  - {name: tied, type: dense, units: 4, params: {weight: {share: h/0/fc.weight}}}
  - {name: out, type: dense, units: 3, params: {bias: {lr_mult: 2, decay_mult: 3}}}
  - softmax_loss
updater: {type: adamw, lr: 0.01, weight_decay: 0.1, clip_norm: 0.3, schedule: cosine}
train: {steps: 4, batch_size: 8, checkpoint_every: 2}
"""
MUON = [{"match": "h/1", "ndim": 2, "updater": {"type": "muon", "weight_decay": 0.1}}]


def job_with(rules, **overrides):
    return singax.load_job(write("job.yaml", JOB), {"params": rules, **overrides})


def settings(key, rules, **overrides):
    net = singax.compile(job_with(rules, **overrides))
    return {name: getattr(parameter, key) for name, parameter in net.parameters.items()}


@pytest.mark.parametrize(
    ("rule", "names"),
    [
        ({"match": "h/0/*"}, "h/0/fc.weight h/0/fc.bias"),
        ({"match": "h", "ndim": 2}, "h/0/fc.weight h/1/fc.weight"),
        ({"match": "h/*/fc", "ndim": [1, 3]}, "h/0/fc.bias h/1/fc.bias"),
        ({"match": ["out.w*", "tied"]}, "tied.bias out.weight"),
        ({"ndim": 1}, "h/0/fc.bias h/1/fc.bias tied.bias out.bias"),
    ],
)
def test_a_rule_matches_by_name_and_by_axes(rule, names):
    frozen = settings("frozen", [rule | {"frozen": True}])
    assert {name for name in frozen if frozen[name]} == set(names.split())


def test_later_rules_win_key_by_key_and_over_the_layers_own():
    rules = [{"ndim": 1, "lr_mult": 5}, {"match": "h/1", "lr_mult": 1, "decay_mult": 0}]
    rates, decays = settings("lr_mult", rules), settings("decay_mult", rules)
    assert [rates[f"{name}.bias"] for name in ("h/0/fc", "h/1/fc", "out")] == [5, 1, 5]
    assert [decays[f"{name}.bias"] for name in ("h/0/fc", "h/1/fc", "out")] == [1, 0, 3]


def test_an_initializer_leaves_lora_starting_at_zero():
    rule, lora = {"ndim": 2, "init": {"type": "constant", "value": 2}}, {"net.out.lora": 2}
    inits, plain = settings("init", [rule], **lora), settings("init", [], **lora)
    assert inits["out.weight"].value == 2
    assert inits["out.lora_b"] == plain["out.lora_b"]
    assert settings("init", [rule | {"match": "*lora_b"}], **lora)["out.lora_b"].value == 2
    inits = settings("init", [rule | {"match": ["*lora_a", "out"]}], **lora)
    assert (inits["out.lora_a"].value, inits["out.lora_b"].value) == (2, 0)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("[{match: h/2/*, lr_mult: 0}]", 'job.yaml:12: params.0: "h/2/*" matches no parameter'),
        ("[{match: [out, otu], lr_mult: 0}]", '"otu" matches no parameter'),
        ("[{match: out, ndim: 3, lr_mult: 0}]", "out.weight has ndim 2"),
        ("[{match: tied.weight, lr_mult: 0}]", "tied to h/0/fc.weight"),
        ("[{match: out}]", "the rule sets nothing"),
        ("[{lr_mul: 1}]", 'did you mean "lr_mult"?'),
        ("[{init: bilinear}]", "h/0/fc."),
        ("[{updater: {type: sgd, clip_norm: 1}}]", "give it as updater.clip_norm"),
        ("[{updater: {type: sgd, schedule: plateau}}]", "only the main updater"),
        ("{ndim: 1, decay_mult: 0}", "params should be a list of rules"),
    ],
)
def test_mistakes_are_named(rules, message):
    assert message in refusal(singax.compile, write("job.yaml", f"{JOB}params: {rules}"))


def test_rules_that_do_less_than_they_say_are_warned_of(caplog):
    rules = [{"match": "tied", "updater": "sgd"}, {"match": "tied", "frozen": True}]
    prepare(job_with(rules, **{"net.tied": {"name": "tied", "type": "batch_norm"}}))
    assert "params.0: updater has no effect" in caplog.text
    assert "its running statistics still change" in caplog.text


def test_check_shows_what_each_rule_matched():
    write("job.yaml", JOB + 'params: [{match: "*.bias", decay_mult: 0}]')
    (found,) = cli_json("check", "job.yaml")["rules"]
    assert found["matched"] == ["h/0/fc.bias", "h/1/fc.bias", "tied.bias", "out.bias"]
    assert (found["parameters"], found["overrides"]) == (15, ["out.bias.decay_mult"])
    assert "h/0/fc.bias, h/1/fc.bias, tied.bias and 1 more" in cli("check", "job.yaml").stdout


@pytest.mark.parametrize("schedule", [{}, {"schedule": "constant"}])
def test_rules_are_stored_with_or_without_a_schedule_of_their_own(schedule):
    job = job_with([{"ndim": 1, "init": "msra", "updater": {"type": "sgd", **schedule}}])
    job.save("stored.yaml")
    stored = singax.load_job("stored.yaml")
    assert (stored, stored.to_dict()) == (job, job.to_dict())
    assert ("schedule" in stored.to_dict()["params"][0]["updater"]) == bool(schedule)


@pytest.mark.parametrize(("kernels", "own"), [("auto", False), slow("reference", True)])
def test_two_updaters_step_as_numpy_does_with_one_clipping(kernels, own):
    """The weight has momentum SGD with a linear decay, and the bias plain SGD at another rate."""
    rows, second = blobs(9), {"type": "sgd", "lr": 0.7} | ({"schedule": "constant"} if own else {})
    schedule = {"type": "linear", "final_lr": 0.05}
    job = {
        "data": {"train": arrays(**rows)},
        "net": [{"name": "fc", "type": "dense", "units": 3, "frozen": True}, "softmax_loss"],
        "params": [
            {"init": {"type": "constant", "value": 0}, "frozen": False},
            {"ndim": 1, "updater": second, "lr_mult": 0.5},
        ],
        "updater": dict(type="sgd", lr=0.2, momentum=0.9, clip_norm=0.5, schedule=schedule),  # noqa: C408
        "train": {"steps": 3, "batch_size": 9, "kernels": kernels},
    }
    train(job)
    w, b, velocity = np.zeros((4, 3)), np.zeros(3), 0
    for step in range(3):
        scores = np.exp(rows["x"] @ w + b)
        error = (scores / scores.sum(1, keepdims=True) - np.eye(3)[rows["y"]]) / 9
        dw, db = rows["x"].T @ error, error.sum(0)
        scale, share = 0.5 / np.sqrt((dw**2).sum() + (db**2).sum()), 1 - 0.75 * step / 3
        assert scale < 1
        velocity = 0.9 * velocity + scale * dw
        w, b = w - 0.2 * share * velocity, b - 0.5 * 0.7 * (1 if own else share) * scale * db
    assert_close(last_weights("run"), {"fc.weight": w, "fc.bias": b})


@pytest.mark.slow
def test_a_second_updater_resumes_bit_for_bit_and_with_the_same_rules_only():
    job = job_with(MUON, **{"updater.schedule": "constant", "train.display_every": 2})
    train(job, "whole")
    train(job, "run", {"train.steps": 2})
    changed = refusal(train, job, "run", {"params.0.updater.lr": 0.5})
    assert "params.0.updater.lr: 0.02 -> 0.5" in changed
    train("run", "run", {"train.steps": 4})
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_a_second_updater_gives_the_same_weights_on_every_cluster():
    train(job_with(MUON), "one")
    clusters = {
        "sharded": {"cluster": {"mesh": {"data": 2}, "shard_state": True}},
        "stages": {"cluster.mesh.stage": 2, "net.out.stage": 1},
        "server": {"cluster.worker_groups": 1},
    }
    for name, overrides in clusters.items():
        train(job_with(MUON, **overrides), name)
        assert_close(last_weights(name), last_weights("one"))
