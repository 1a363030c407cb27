"""`export --format transformers`. Its folders are read by `convert`, which has Transformers' answers.

`scripts/compare-transformers round_trip` loads the same exports in Transformers itself.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from pretrained import cases, texts
from pretrained.texts import HEAD, STORY, write_job, write_model
from safetensors.numpy import load_file
from small_jobs import JOB, cli, refusal, slow, write
from small_jobs import write_job as write_plain_job

import singax
from singax.inference.converted import save_model
from singax.inference.model_conversion import convert_model
from singax.job import build_net
from singax.prepare.warm_start import initial_weights

LABELS = {"0": "glad", "1": "sad", "2": "wary"}


def untrained(job):
    """A job's model with random weights wherever it has no pretrained ones. It compiles nothing."""
    net = build_net(job := singax.load_job(job))
    weights = cases.random_weights({name: each.shape for name, each in net.parameters.items()})
    save_model(Path("saved"), job, weights | initial_weights(job, net))
    return singax.load("saved")


def export(run, *layers):
    run.export("back", layers or None, format="transformers")
    return json.loads(Path("back/config.json").read_text())


def converted(folder="model", out="converted"):
    convert_model(folder, Path(out))
    return singax.load(out)


@pytest.mark.parametrize(
    "case", ["gpt2", "bert-base", *map(slow, ["qwen2", "bert-untied", "distilbert-spans"])]
)
def test_a_converted_model_comes_back_as_it_was(case):
    cases.write_model(case, dtype="bfloat16")
    assert export(converted()) == cases.CASES[case] | {"dtype": "float32"}
    found, weights = load_file("back/model.safetensors"), cases.weights(case)
    if case == "bert-untied":  # Transformers saves this beside the bias that it uses
        del found["cls.predictions.bias"], weights["cls.predictions.bias"]
    np.testing.assert_equal(found, weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["labels", "score"])
def test_a_fine_tuned_model_gives_the_runs_outputs(name):
    run, (architecture, problem, labels) = texts.fine_tune(name), texts.FINE_TUNED[name][-1]
    config = export(run)
    assert (config["architectures"], config.get("problem_type")) == ([architecture], problem)
    assert list(config.get("id2label", {}).values()) == labels
    inputs = texts.new_texts(name)
    (ours,), theirs = run.predict(inputs).values(), converted("back").predict(inputs)["logits"]
    np.testing.assert_allclose(theirs, ours, rtol=1e-5, atol=1e-5)


def test_a_layer_after_mean_pooling_becomes_a_dense_module_and_is_announced(caplog):
    write_model("bert-base", sentence=True)
    run = untrained(write_job())
    assert export(run)["id2label"] == LABELS
    modules = json.loads(Path("back/modules.json").read_text())
    assert [module["path"] for module in modules] == ["", "1_Pooling", "2_Dense"]
    dense = load_file("back/2_Dense/model.safetensors")
    np.testing.assert_equal(dense["linear.weight"].T, np.asarray(run.params["logits.weight"]))
    assert load_file("back/model.safetensors").keys() == cases.weights("bert-base").keys()
    assert "BertModel without your last layer" in caplog.text


@pytest.mark.slow
def test_a_causal_classifier_gets_a_padding_token_and_cannot_have_a_bias():
    write_model("gpt2", pad_token_id=None)
    assert export(untrained(write_job()))["pad_token_id"] == 0
    assert json.loads(Path("back/tokenizer_config.json").read_text())["pad_token"] == "[END]"
    Path("saved").rename("unbiased")
    biased = untrained(write_job(after=[HEAD[0] | {"bias": True}, HEAD[1]]))
    assert "it has bias: true, and the model has false" in refusal(export, biased)


@pytest.mark.slow
def test_other_layers_are_refused_and_the_model_can_be_exported_without_them():
    write_model("distilbert-base")
    run = untrained(write_job(after=[{"type": "dense", "units": 5}, "tanh", *HEAD]))
    assert "--layer pretrained/layers exports the model without" in refusal(export, run)
    assert not Path("back").exists()
    assert export(run, "pretrained/layers")["architectures"] == ["DistilBertModel"]
    np.testing.assert_equal(load_file("back/model.safetensors"), cases.weights("distilbert-base"))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("approximate: true", "approximate: false", "it has approximate: false"),
        ("from: [fed, mixed]", "from: [fed, input]", "where the model"),
        (
            "{name: norm, type: layer_norm",
            "{name: norm, type: rms_norm",
            "the model has layer_norm",
        ),
    ],
)
def test_an_edited_net_is_refused(old, new, expected):
    convert_model(str(cases.write_model("gpt2")), Path("converted"))
    text = Path("converted/job.yaml").read_text()
    assert old in text
    write("converted/job.yaml", text.replace(old, new))
    done = cli("export", "converted", "--format", "transformers", "--output", "back")
    assert done.exit_code == 2
    assert "the net is no GPT2LMHeadModel" in done.output
    assert expected in done.output


@pytest.mark.slow
def test_the_output_spares_the_model_and_other_models_and_may_be_written_again():
    write_model("gpt2")
    run = untrained(write_job({}, ["softmax_loss"], STORY))
    assert export(run) == export(run)
    write("other/modules.json", "[]")
    for output, expected in [
        ("model", "the model that the run started from"),
        ("other", "another model's modules.json"),
        ("job.yaml", "it is a file"),
    ]:
        assert expected in refusal(run.export, output, format="transformers")
    assert "add --format transformers" in refusal(run.export, "new")
    assert 'did you mean "transformers"' in refusal(run.export, "new", format="transformer")


@pytest.mark.slow
def test_a_net_of_the_users_own_is_refused():
    assert "the net has no pretrained model" in refusal(export, untrained(write_plain_job(JOB)))
