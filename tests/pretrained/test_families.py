"""The families of text models, against the answers that Transformers gave for small random ones."""

import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from pretrained import cases
from safetensors.numpy import load_file, save_file
from small_jobs import cli_json, refusal, slow

import singax
from singax.data.text.choice import Bpe
from singax.inference.model_conversion import convert_model
from singax.job import job_data
from singax.pretrained.hub import Repository
from singax.pretrained.matching import load_arrays
from singax.pretrained.model import Model

QUICK = ("gpt2", "llama-3", "roberta")


def converted(folder, out="converted"):
    convert_model(str(folder), Path(out))
    return singax.load(out)


def scattered(inputs):
    """The rows' tokens in order, with padding before and among them; and where each one went."""
    places = np.zeros((3, cases.LIMIT - 2), bool)
    places[0, 3:], places[1, [1, 2, 5, 8]], places[2, 6] = True, True, True
    moved = {name: np.zeros(places.shape, np.int64) for name in inputs}
    for name, values in inputs.items():
        moved[name][places] = values[inputs["attention_mask"] == 1]
    return moved, places


@pytest.mark.parametrize("case", [c if c in QUICK else slow(c) for c in cases.CASES])
def test_a_model_gives_transformers_outputs_wherever_its_padding_is_and_its_weights_back(
    case, caplog
):
    run, inputs, answers = (
        converted(cases.write_model(case)),
        cases.inputs(case),
        cases.answers(case),
    )
    moved, places = scattered(inputs)
    both = {k: np.vstack([np.pad(v, ((0, 0), (0, 3))), moved[k]]) for k, v in inputs.items()}
    outputs, mask = run.predict(both), inputs["attention_mask"]
    assert outputs.keys() == answers.keys()
    for name, answer in answers.items():
        right, elsewhere = outputs[name][:3], outputs[name][3:]
        if answer.shape[:2] == mask.shape:
            right, elsewhere, answer = (
                right[:, :-3][mask == 1],
                elsewhere[places],
                answer[mask == 1],
            )
        for ours in (right, elsewhere):
            np.testing.assert_allclose(ours, answer, 0, 1e-4 * np.abs(answer).max(), err_msg=name)
    assert "pad_token_id" not in caplog.text
    padding = cases.CASES[case].get("pad_token_id", 1)
    both["input_ids"][[0, 1], [2, 3]] = padding  # inside one row, and at the end of another
    run.predict(both | {"position_ids": both["attention_mask"]})
    assert "does not read the given position_ids" in caplog.text
    count = 2 if case.startswith("roberta") else int(case.endswith("classes"))
    assert re.findall(r"(\d) of 6 rows have an unmasked", caplog.text) == [str(count)][:count]
    back = run.saved_model.pretrained.stored(run.params)
    expected = cases.weights(case)
    if "cls.predictions.decoder.bias" in expected:  # it is the one in use
        expected["cls.predictions.bias"] = expected["cls.predictions.decoder.bias"]
    np.testing.assert_equal(back, expected)


@pytest.mark.slow
def test_a_model_without_a_tokenizer_may_have_a_long_limit(caplog):
    caplog.set_level("INFO", "singax")
    for out, limit in (("long", 1000), ("longest", 2**20)):
        net = convert_model(
            str(cases.write_model("llama", max_position_embeddings=limit)), Path(out)
        )
        assert net.fields["input_ids"].shape[1] == min(limit, 32_768)
    assert "takes 32,768 of the model's 1,048,576 tokens" in caplog.text


def test_a_checkpoint_of_pretraining_gives_its_body(caplog):
    caplog.set_level("INFO", "singax")
    arrays = cases.weights("bert-masked") | cases.weights("bert")
    folder = cases.write_model("bert-masked", arrays=arrays, architectures=["BertForPreTraining"])
    net = convert_model(str(folder), Path("out"))
    assert list(net.predictions()) == ["last_hidden_state", "pooler_output"]
    assert "is a BertForPreTraining; its body alone" in caplog.text
    found = load_file("out/weights.safetensors")["pooler.weight"]
    np.testing.assert_equal(found, arrays["bert.pooler.dense.weight"].T)


@pytest.mark.slow
def test_a_token_classifier_may_have_one_score():
    arrays = cases.weights("bert-tags")
    arrays |= {name: arrays[name][:1] for name in ("classifier.weight", "classifier.bias")}
    run = converted(cases.write_model("bert-tags", arrays=arrays, id2label={"0": "score"}))
    inputs, expected = cases.inputs("bert-tags"), cases.answers("bert-tags")["logits"][..., :1]
    assert cases.error(run.predict(inputs)["logits"], expected, inputs["attention_mask"]) < 1e-4


def layers_of(case, **settings):
    model = Model.read(Repository(cases.write_model(case, arrays={}, **settings)))
    return [entry for block in model.blocks().values() for entry in block] + model.entries()


@pytest.mark.parametrize(
    ("case", "settings", "rates"),
    [
        (
            "gpt2",
            {"attn_pdrop": 0.2, "resid_pdrop": 0.3, "embd_pdrop": 0.4},
            [0.2, 0.3, 0.3, 0.4],
        ),
        (
            "roberta",
            {"attention_probs_dropout_prob": 0.2, "hidden_dropout_prob": 0.3},
            [0.2, 0.3, 0.3, 0.3, 0.3, 0.3],
        ),
        ("bert", {"classifier_dropout": 0}, [0.1, 0.1, 0.1, 0.1, 0]),
        ("distilbert", {"attention_dropout": 0.4, "dropout": 0.3}, [0.4, 0.3, 0.3, 0.2]),
        ("llama", {"attention_dropout": 0.2}, [0.2]),
    ],
)
def test_each_dropout_has_its_own_rate(case, settings, rates):
    found = (entry.get("rate", entry.get("dropout")) for entry in layers_of(case, **settings))
    assert [rate for rate in found if rate is not None] == rates


def test_both_spellings_of_the_rotary_settings_give_the_same_layers():
    rope = dict(cases.CASES["llama-3"]["rope_parameters"])
    old = {"rope_parameters": None, "rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    assert layers_of("llama-3", **old) == layers_of("llama-3")


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"add_cross_attention": True}),
        ("gpt2", {"activation_function": "quick_gelu"}),
        ("gpt2", {"architectures": ["GPT2DoubleHeadsModel"]}),
        ("gpt2", {"n_layer": 10**9}),
        ("gpt2", {"n_embd": "wide"}),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}),
        ("llama", {"rope_scaling": {"type": "linear"}}),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}),
        ("llama", {"rope_interleaved": True}),
        ("llama", {"is_causal": False}),
        ("llama", {"sliding_window": 4}),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("bert", {"position_embedding_type": "relative_key"}),
        ("bert", {"is_decoder": True}),
        ("bert", {"pruned_heads": {"0": [1]}}),
        ("bert", {"model_type": "t5"}),
        ("roberta", {"pad_token_id": None}),
        ("distilbert", {"activation": "mish"}),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name_and_line(case, settings):
    message = refusal(layers_of, case, **settings)
    assert message.startswith("model/config.json:") and message[18].isdigit()
    assert next(iter(settings)) in message.splitlines()[0]


def test_an_unknown_family_lists_the_known_ones():
    assert "gpt2, llama, qwen2" in refusal(layers_of, "bert", model_type="t5")


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """The shapes of the arrays of two converted cases."""

    def of(case):
        folder = tmp_path_factory.mktemp(case)
        net = convert_model(str(cases.write_model(case, folder / "model")), folder / "out")
        return {name: parameter.shape for name, parameter in net.parameters.items()}

    return {case: of(case) for case in ("gpt2", "bert")}


def loaded(case, shapes, arrays=None, **settings):
    repository = Repository(cases.write_model(case, arrays=arrays, **settings))
    return load_arrays(repository, Model.read(repository), shapes[case])


def test_old_names_and_buffers_load_alike(shapes, caplog):
    caplog.set_level("INFO", "singax")
    old = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("Norm.bias", "Norm.beta"): array
        for name, array in cases.weights("bert").items()
    }
    old["bert.embeddings.position_ids"] = np.arange(12)[None]
    np.testing.assert_equal(loaded("bert", shapes, old), loaded("bert", shapes))
    bare = {k.removeprefix("transformer."): array for k, array in cases.weights("gpt2").items()}
    bare |= {"h.0.attn.bias": np.ones((1, 1, 12, 12), bool), "lm_head.weight": bare["wte.weight"]}
    np.testing.assert_equal(loaded("gpt2", shapes, bare), loaded("gpt2", shapes))
    bare.pop("wte.weight")
    np.testing.assert_equal(loaded("gpt2", shapes, bare), loaded("gpt2", shapes))
    assert not caplog.text


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_shards_of_16_bit_floats_load_as_float32(shapes, dtype):
    arrays = {name: array.astype(dtype) for name, array in cases.weights("gpt2").items()}
    expected = loaded("gpt2", shapes, {name: a.astype(np.float32) for name, a in arrays.items()})
    Path("model/model.safetensors").unlink()
    files = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(arrays)}
    for file in set(files.values()):
        save_file({name: arrays[name] for name in arrays if files[name] == file}, f"model/{file}")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    repository = Repository(Path("model"))
    found = load_arrays(repository, Model.read(repository), shapes["gpt2"])
    np.testing.assert_equal(found, expected)
    assert {array.dtype.name for array in found.values()} == {"float32"}


@pytest.mark.parametrize(
    ("case", "changes", "expected"),
    [
        ("gpt2", {"transformer.ln_f.bias": None}, "lack transformer.ln_f.bias"),
        ("bert", {"classifier.bias": None}, "lack classifier.bias"),
        ("gpt2", {"transformer.h.2.ln_1.bias": np.ones(12)}, "have transformer.h.2.ln_1.bias"),
        ("gpt2", {"lm_head.weight": np.ones((29, 12))}, "set tie_word_embeddings to false"),
        (
            "bert",
            {"classifier.weight": np.ones((12, 3))},
            "is [12, 3], and the layer needs [3, 12]",
        ),
        ("bert", {"classifier.bias": np.full(3, np.nan)}, "not finite"),
        ("bert", {"classifier.weight": np.ones((3, 12), np.int8)}, "quantized"),
    ],
)
def test_weights_that_do_not_fit_are_refused(shapes, case, changes, expected):
    arrays = {k: v for k, v in (cases.weights(case) | changes).items() if v is not None}
    assert expected in refusal(loaded, case, shapes, arrays)


def test_the_weights_of_another_head_are_reported(shapes, caplog):
    caplog.set_level("INFO", "singax")
    loaded("bert", shapes, cases.weights("bert") | {"cls.seq_relationship.bias": np.ones(2)})
    assert "cls.seq_relationship.bias" in caplog.text


def write_modules(folder, pooling, *others):
    kinds = {"Transformer": "", "Pooling": "1_Pooling", **{kind: f"2_{kind}" for kind in others}}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": v} for k, v in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


@pytest.mark.slow
def test_a_sentence_embedding_joins_its_poolings_and_has_length_one():
    modes = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "lasttoken")
    arrays = {k: v for k, v in cases.weights("bert-base").items() if "pooler" not in k}
    folder = cases.write_model("bert-base", arrays=arrays)
    write_modules(folder, {f"pooling_mode_{mode}": True for mode in modes}, "Normalize")
    outputs = converted(folder).predict(cases.inputs("bert-base"))
    assert list(outputs) == ["last_hidden_state", "sentence_embedding"]
    states = cases.answers("bert-base")["last_hidden_state"]
    for found, row, length in zip(
        outputs["sentence_embedding"], states, cases.LENGTHS, strict=True
    ):
        row = row[:length]
        joined = np.hstack([row[0], row.max(0), row.mean(0), row.sum(0) / length**0.5, row[-1]])
        np.testing.assert_allclose(found, joined / np.linalg.norm(joined), atol=1e-5)


@pytest.mark.slow
def test_a_dense_module_is_applied_and_exported():
    folder = write_modules(cases.write_model("bert-base"), {"pooling_mode": "cls"}, "Dense")
    dense = cases.random_weights({"linear.weight": (5, 12), "linear.bias": (5,)})
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/config.json").write_text('{"in_features": 12, "out_features": 5}')
    save_file(dense, folder / "2_Dense/model.safetensors")
    found = converted(folder).predict(cases.inputs("bert-base"))["sentence_embedding"]
    first = cases.answers("bert-base")["last_hidden_state"][:, 0]
    expected = np.tanh(first @ dense["linear.weight"].T + dense["linear.bias"])
    np.testing.assert_allclose(found, expected, atol=1e-5)
    cli_json("export", "converted", "--format", "transformers", "--output", "back")
    np.testing.assert_equal(load_file("back/2_Dense/model.safetensors"), dense)
    assert Path("back/2_Dense/config.json").exists()


def test_a_sentence_model_may_lower_the_case_and_leave_its_length_to_the_tokenizer():
    folder = write_modules(cases.write_model("bert-base"), {})
    for name, text in Bpe(vocab=258).train(["a"], chat=False, pairs=False).files.items():
        (folder / name).write_text(text, "utf-8")
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 5}')
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    convert_model("model", Path("out"))
    encoding = job_data(singax.load_job("out")).schema.vocabulary
    rows = encoding.tokenize(np.array(["ABCDEFG", "abcde"], object)).ids[np.arange(2)]
    assert rows.shape == (2, cases.LIMIT) and (rows[0] == rows[1]).all()


@pytest.mark.parametrize(
    ("pooling", "others", "expected"),
    [
        ({"pooling_mode": "weightedmean"}, (), '"weightedmean" is not supported'),
        ({"pooling_mode_weightedmean_tokens": True}, (), "weightedmean_tokens: true is not"),
        ({}, ("LayerNorm",), "LayerNorm are not supported"),
        ({}, ("Dense",), "has no 2_Dense/config.json"),
    ],
)
def test_other_sentence_modules_are_refused(pooling, others, expected):
    folder = write_modules(cases.write_model("bert-base"), pooling, *others)
    assert expected in refusal(converted, folder)


def test_a_sentence_model_may_not_override_its_config():
    folder = write_modules(cases.write_model("bert-base"), {})
    (folder / "sentence_bert_config.json").write_text('{"config_args": {"hidden_act": "relu"}}')
    assert "sentence_bert_config.json:1: config_args" in refusal(converted, folder)
