"""`{type: pretrained}`: what it expands to, what it refuses, and runs that outlive their model."""

import functools
import logging
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml
from huggingface_hub import constants
from pretrained import cases, texts
from pretrained.test_hub import FIRST, SECOND, hub  # noqa: F401 (a fixture)
from pretrained.texts import HEAD, STORY, write_job, write_model
from small_jobs import assert_same_run, cli, cli_json, last_weights, refusal, write

import singax
from singax.job import build_net
from singax.job.json_schema import json_schema
from singax.layers import LAYERS, Dense
from singax.prepare.lint import default_rate
from singax.prepare.warm_start import initial_weights
from singax.sweep.search import open_sweep

LOSS = ["softmax_loss"]


def net_of(path="job.yaml", overrides=()):
    job = singax.load_job(path, overrides)
    return job, build_net(job)


def shape_of(net, name):
    return net.signatures["test"][net.phases["test"].resolve(name)].outputs[0].shape[1:]


def train(job="job.yaml", out="run", **options):
    return singax.train(job, out, progress=False, **options)


@pytest.mark.parametrize(
    ("case", "entry", "after", "source", "head", "shape"),
    [
        ("bert-base", {}, HEAD, {}, "pooled", (12,)),
        ("bert", {}, LOSS, {}, "classification", (3,)),
        ("bert", {"output": "tokens"}, ["first", *HEAD], {}, "hidden", (cases.LIMIT, 12)),
        ("gpt2", {}, ["dropout", *HEAD], {}, "pooled", (12,)),
        ("gpt2-base", {}, LOSS, STORY, "causal_lm", (cases.LIMIT, cases.VOCAB)),
        ("llama", {}, HEAD, STORY, "hidden", (cases.LIMIT, 12)),
        ("llama", {}, LOSS, {"label": None}, "causal_lm", (cases.LIMIT, cases.VOCAB)),
    ],
)
def test_the_entry_gives_what_the_next_layer_needs(case, entry, after, source, head, shape):
    write_model(case)
    job, net = net_of(write_job(entry, after, source))
    assert (job.origin.models["pretrained"].head, shape_of(net, "pretrained")) == (head, shape)
    assert singax.load_job(job.to_dict()).net == job.net


@pytest.mark.parametrize(
    ("entry", "after", "last"), [({}, HEAD, "global_avg_pool"), ({"output": "head"}, HEAD, "power")]
)
def test_a_sentence_model_is_normalized_only_as_its_own_head(entry, after, last):
    write_model("bert-base", sentence=True)
    job = singax.load_job(write_job(entry, after))
    assert job.net.by_name["pretrained/sentence_embedding"].layer.type_name == last
    assert (job.data.train.length, job.data.train.tokenizer) == (10, Path("model").absolute())


@pytest.mark.slow
def test_a_pair_of_texts_gives_transformers_answer():
    write_model("bert")
    job, net = net_of(write_job({}, LOSS, {"text": ["title", "review"]}))
    given = cases.inputs("bert")
    batch = {
        ours: np.where(given["attention_mask"], given[theirs], -1).astype(np.int32)
        for ours, theirs in {"x": "input_ids", "token_type_ids": "token_type_ids"}.items()
    }
    found, _ = net.apply(initial_weights(job, net), {}, batch, layers=["pretrained"])
    np.testing.assert_allclose(found["pretrained"], cases.answers("bert")["logits"], atol=1e-5)


def test_a_pair_under_usual_headings_has_its_token_types():
    write_model("bert-base")
    write_job(source={"text": None, "label": None, "path": "pairs.csv"})
    write("pairs.csv", "sentence1,sentence2,label\na,b,no\nc,d,yes\n")
    assert singax.load_job("job.yaml").net.by_name["pretrained/types"].inputs == ("token_type_ids",)


@pytest.mark.parametrize("keys", [{"frozen": True}, {"lora": 2}])
def test_layers_that_start_untrained_train_beside_a_frozen_model(keys, caplog):
    write_model("distilbert-masked")
    job, net = net_of(write_job(keys))
    trained = {k for k, each in net.parameters.items() if not (each.frozen or each.adapter)}
    assert {name.partition(".")[0] for name in trained} == {"pretrained/pooler", "logits"}
    assert initial_weights(job, net).keys() == {k for k, v in net.parameters.items() if v.frozen}
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_lr_mult_is_for_the_pretrained_layers_and_the_jobs_rules_win():
    write_model("distilbert-masked")
    rules = [{"match": "body/tokens", "lr_mult": 3}]
    job, net = net_of(write_job({"name": "body", "lr_mult": 0.1}, params=rules))
    names = ["body/layers/1/up", "body/tokens", "body/pooler", "logits"]
    assert [net.parameters[f"{name}.weight"].lr_mult for name in names] == [0.1, 3, 1, 1]
    assert singax.load_job(job.to_dict()).params == job.params
    assert 'params.0: "typo" matches no' in refusal(net_of, overrides=["params.0.match=typo"])


@pytest.mark.parametrize("fresh", [[], ["pretrained/layers/1/*"]])
def test_an_initializer_that_only_loaded_weights_would_get_is_warned_of(fresh, caplog):
    write_model("bert-base")
    path = write_job(params=[{"match": "pretrained/layers/1", "init": "gaussian"}])
    initial_weights(*net_of(path, {"train.init_from.fresh": fresh}))
    assert ("params.0: init has no effect" in caplog.text) == (not fresh)


@pytest.mark.parametrize(
    ("entry", "updater", "warns"),
    [
        ({}, None, True),
        ({}, {"type": "adamw", "lr": 0.001}, False),
        ({"lr_mult": 0.05}, "adamw", False),
        ({"lora": 2}, None, False),
    ],
)
def test_training_a_whole_transformer_at_the_default_rate_is_warned_of(entry, updater, warns):
    write_model("bert-base")
    job, net = net_of(write_job(entry, updater=updater))
    assert [problem.position.line for problem in default_rate(job, net)] == [4] * warns


def test_two_models_load_their_own_weights_and_a_shared_one_loads_none():
    write_model("bert-base")
    write_model("bert", "other", layer_norm_eps=0.5)
    second = {"name": "b", "type": "pretrained", "model": "other", "from": "x"}
    again = second | {"name": "c", "share": "b"}
    joined = {"type": "concat", "from": ["a", "b", "c"]}
    job, net = net_of(write_job({"name": "a"}, [second, again, joined, *HEAD]))
    assert [job.net.by_name[f"{m}/layers/0/mlp_norm"].layer.eps for m in "ab"] == [0.01, 0.5]
    weights, table = initial_weights(job, net), "embeddings.word_embeddings.weight"
    assert net.parameters.keys() - weights.keys() == {"logits.weight", "logits.bias"}
    np.testing.assert_equal(weights["a/tokens.weight"], cases.weights("bert-base")[table])
    np.testing.assert_equal(weights["b/tokens.weight"], cases.weights("bert")[f"bert.{table}"])

    texts.write_tokenizer("other", texts.WORDS[::-1])
    assert "other and model have different tokenizers" in refusal(singax.load_job, "job.yaml")


@pytest.mark.parametrize(
    ("entry", "after", "source", "expected"),
    [
        (
            {"model": "./absent"},
            HEAD,
            {},
            ':4: layer "pretrained" (pretrained): there is no folder',
        ),
        ({"lr_mul": 1}, HEAD, {}, 'did you mean "lr_mult"'),
        ({"lora": "high"}, HEAD, {}, ':4: layer "pretrained" (pretrained): lora should be'),
        ({"revision": "v1"}, HEAD, {}, "a folder, which has no revisions"),
        ({"repeat": 2}, HEAD, {}, "cannot have repeat"),
        ({"frozen": True, "lr_mult": 0.1}, HEAD, {}, "lr_mult has no effect"),
        ({"output": "sentence"}, HEAD, {}, "is for models of sentence-transformers"),
        ({"output": "head"}, HEAD, {}, "has no head of its own"),
        ({}, LOSS, {}, "model has no classifier"),
        ({}, LOSS, STORY, "is not a causal language model"),
        ({}, HEAD, {"length": 13}, ":2: length is 13, and model reads at most 12 tokens"),
        ({}, HEAD, {"tokenizer": "bpe"}, ":2: with this tokenizer, the data has other tokens"),
        ({}, HEAD, {"tokenizer": "reversed"}, "the data has other tokens"),
        ({"output": "pooled"}, HEAD, STORY | {"unit": "word"}, "with this unit"),
        ({}, HEAD, {"type": "digits"}, "model reads text, and the digits source"),
    ],
)
def test_a_mistake_is_reported_at_its_line(entry, after, source, expected):
    write_model("bert-base")
    texts.write_tokenizer("reversed", texts.WORDS[::-1])
    assert expected in refusal(singax.load_job, write_job(entry, after, source))


def test_a_copy_of_the_tokenizer_is_accepted_and_another_one_with_fresh_embeddings():
    write_model("bert-base")
    texts.write_tokenizer("copy")
    texts.write_tokenizer("reversed", texts.WORDS[::-1])
    assert singax.load_job(write_job(source={"tokenizer": "copy/tokenizer.json"})).origin
    fresh = {"init_from": {"fresh": ["pretrained/tokens"]}}
    job, net = net_of(write_job(source={"tokenizer": "reversed"}, train=fresh))
    assert "pretrained/tokens.weight" not in initial_weights(job, net)


def test_new_data_for_a_stored_job_gets_the_models_tokenizer():
    write_model("bert-base")
    singax.load_job(write_job()).save("stored.yaml")
    write("new.yaml", "train: {type: csv, path: reviews.csv, text: title, label: mood}")
    assert singax.load_job("stored.yaml", data="new.yaml").data.train.tokenizer.name == "model"


def test_a_classifiers_own_classes_are_compared_with_the_datas():
    write_model("bert")
    expected = "(glad, sad, wary) take the place of the model's (red, green, blue)"
    assert expected in cli("check", write_job({}, LOSS)).output


def test_a_block_or_a_plugin_named_pretrained_keeps_its_meaning(monkeypatch):
    job = {"data": {"train": "digits"}, "train": {"steps": 1}}
    job["net"] = [{"type": "pretrained", "units": 3}]
    block = {"args": ["units"], "layers": [{"type": "dense", "units": "$units"}]}
    assert (
        "pretrained/dense" in singax.load_job(job | {"blocks": {"pretrained": block}}).net.by_name
    )
    inside = {"blocks": {"tower": [{"type": "pretrained", "model": "model"}]}, "net": ["tower"]}
    assert "cannot be inside a block" in refusal(singax.load_job, job | inside)
    monkeypatch.setitem(LAYERS._members, "pretrained", Dense)
    assert singax.load_job(job).net.by_name["pretrained"].layer == Dense(units=3)


@pytest.mark.slow
def test_the_json_schema_knows_the_entrys_keys():
    validator = jsonschema.Draft202012Validator(json_schema())
    for entry, valid in [({"lora": 8, "output": "head"}, True), ({"output": "all"}, False)]:
        assert validator.is_valid(yaml.safe_load(Path(write_job(entry)).read_text())) == valid


def on_the_hub(server):
    texts.write_tokenizer(server.folder / FIRST, encoder=False)
    texts.write_tokenizer(server.folder / SECOND, encoder=False)
    return write_job({"model": "us/model", "lora": 2}, LOSS, STORY | {"length": 4})


def test_check_and_draw_download_no_weights(hub):  # noqa: F811
    assert cli_json("check", on_the_hub(hub))["frozen_and_unloaded"] == []
    assert cli("draw", "job.yaml", "--output", "net.svg").exit_code == 0
    assert not [name for _, name in hub.requests if "safetensors" in name]


@pytest.mark.slow
def test_a_run_needs_no_hub_and_stays_at_its_commit(hub):  # noqa: F811
    class Crash(singax.Callback):
        def on_step(self, training):
            if training.step == 2:
                raise KeyError

    train(on_the_hub(hub), "whole")
    with pytest.raises(KeyError):
        train(callbacks=[Crash()])
    hub.branches["main"], hub.requests = SECOND, []
    shutil.rmtree(constants.HF_HUB_CACHE)
    run = train()
    assert_same_run("run", "whole")
    assert run.generate("good a", length=2).startswith("good a")
    assert run.export("back", format="transformers")
    assert cli_json("train", "run", "--set", "train.steps=3")["resumed_from"] == 2
    assert not hub.requests
    other = cli("train", "job.yaml", "--out", "run", "--set", "net.pretrained.revision=next")
    assert "the job differs" in other.output


@pytest.mark.slow
def test_a_run_outlives_its_models_folder_and_a_new_run_can_start_from_it():
    write_model("bert-base", sentence=True)
    job = write_job({"frozen": True})
    train(job)
    Path("model/model.safetensors").unlink()
    started, net = singax.load_job(job, weights="run"), net_of()[1]
    np.testing.assert_equal(initial_weights(started, net), last_weights("run"))
    assert ":4: " in refusal(initial_weights, singax.load_job(job), net)
    shutil.rmtree("model")
    assert cli_json("train", job, "--out", "run", "--set", "train.steps=3")["resumed_from"] == 2
    assert singax.load("run").predict(["good a"])["logits"].shape == (1, 3)
    assert cli_json("check", "run")["parameters"] == sum(map(np.size, last_weights("run").values()))
    assert cli("draw", "run", "--output", "net.svg").exit_code == 0


@pytest.mark.slow
def test_a_sweep_that_has_trained_opens_without_its_model():
    def opened():
        load = functools.partial(singax.load_job, "job.yaml")
        fixed, vary = ["data.validation=0.25"], ["train.steps=1,2"]
        return open_sweep(load, fixed=fixed, vary=vary, count=None, seed=None, out="sweep")

    write_model("bert-base", sentence=True)
    write_job({"frozen": True})
    (sweep := opened()).path.mkdir()
    sweep.write(sweep.trials)
    for trial in sweep.trials:
        train(sweep.job_file(trial), sweep.run_folder(trial))
    shutil.rmtree("model")
    assert opened().pending() == []
