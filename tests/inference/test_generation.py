"""Generation: sampling, the context, streaming, prompts and the command."""

import json
import logging
import shutil

import jax
import numpy as np
import pytest
from pretrained import cases
from small_jobs import ROOT, cli, cli_json, refusal, slow, train, write

import singax
from singax.compiler import Net
from singax.inference.generation import Generation, Sampler, language_model, text
from singax.inference.generation.language_model import LanguageModel
from singax.kernels import Kernels
from singax.layers import Activation
from singax.layers.layer import Spec

EMBED = {"type": "embed", "vocab": 9, "units": 8}
HEAD = [{"name": "logits", "type": "dense", "units": 9}, "softmax_loss"]
ATTENTION = {"type": "attention", "heads": 2, "causal": True, "rotary": True}
GRU = {"type": "gru", "units": 8}


def test_top_k_and_top_p_keep_what_transformers_keeps():
    random = np.random.default_rng(0)
    for _ in range(200):
        logits, temperature = random.normal(0, 2, 30).astype("f"), random.uniform(0.3, 3)
        top_k, top_p = random.choice([1, 5, 29, 50]), random.choice([0, random.uniform(), 1])
        order = np.argsort(-logits)[:top_k]
        shares = np.exp(logits[order].astype(float) / temperature)
        before = (shares.cumsum() - shares) / shares.sum()
        expected = order[(before < top_p) | (before == 0) | (top_p == 1)]
        kept = Sampler(temperature, top_k, top_p).kept(logits)
        assert set(np.flatnonzero(kept)) == set(expected)
    assert Sampler(top_k=2).kept(np.float32([1, 3, 1, 1])).tolist() == [True, True, False, False]


def test_tokens_are_drawn_with_the_probabilities_that_remain():
    random, sampler = np.random.default_rng(0), Sampler(temperature=2, top_p=0.8)
    logits = 2 * np.log([0.15, 0.5, 0.1, 0.25])
    counts = np.bincount([sampler(logits, random) for _ in range(2000)], minlength=4)
    np.testing.assert_allclose(counts / 2000, np.array([0.15, 0.5, 0, 0.25]) / 0.9, atol=0.035)
    assert counts[2] == 0


@pytest.mark.parametrize(
    "setting", [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 0}, {"top_p": 1.5}]
)
def test_a_setting_out_of_range_is_refused_by_name(setting):
    assert refusal(Sampler, **setting).startswith(*setting)


def test_pieces_are_whole_characters_that_add_up_to_the_text():
    def decode(ids):
        return bytes(ids).decode(errors="replace")

    found = list(text.pieces(decode, list("é".encode()), "a→😀b".encode()))
    assert found == ["a", "→", "😀", "b"]
    broken = [0xE2, 0x86, *b"x", 0xF0]
    assert "".join(text.pieces(decode, [], broken)) == decode(broken)


def random_model(layers, window, **options):
    """A `LanguageModel`, its weights, and the logits after some tokens by the plain forward pass."""
    data = {"train": {"type": "random", "shape": [window], "vocab": 9, "classes": 9}}
    graph = singax.load_job(
        {"data": data, "net": [EMBED, *layers, *HEAD], "train": {"steps": 1}}
    ).net
    fields = dict.fromkeys("xy", Spec((1, window), np.int32))
    net, plain, random = (
        Net(graph, fields),
        Net(graph, fields, Kernels("reference")),
        np.random.RandomState(0),
    )
    params = {k: random.normal(0, 0.7, p.shape).astype("f") for k, p in net.parameters.items()}
    apply = jax.jit(lambda x: plain.apply(params, {}, {"x": x[None]})[0]["logits"][0])

    def forward(tokens):
        return apply(np.int32([*tokens, *[0] * 40][:40]))[len(tokens) - 1]

    return LanguageModel(net, jax.devices()[0], **options), (jax.device_put(params), {}), forward


def dropped_counts(model, weights, forward, prompt, steps):
    """Check each prediction against the tokens that it claims to have read."""
    random = np.random.default_rng(0)
    tokens, counts = random.integers(0, 9, prompt).tolist(), []
    for _, (logits, dropped) in zip(range(steps), model.predictions(weights, tokens), strict=False):
        np.testing.assert_allclose(logits, forward(tokens[dropped:]), atol=1e-4, equal_nan=False)
        tokens.append(int(random.integers(9)))
        counts.append(dropped)
    return counts


def test_a_full_context_keeps_its_newer_half_and_a_second_call_compiles_nothing(monkeypatch):
    monkeypatch.setattr(language_model, "_PREFILL_TOKENS", 4)
    made = random_model([ATTENTION], window=6)
    assert dropped_counts(*made, prompt=4, steps=9) == [0, 0, 0, 4, 4, 4, 4, 8, 8]
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert dropped_counts(*made, prompt=9, steps=2) == [3, 7]
        assert dropped_counts(*made, prompt=1, steps=2) == [0, 0]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not events


@pytest.mark.parametrize(
    ("layers", "options", "dropped"),
    [
        slow([GRU], {"sliding": True}, [0] * 9),
        slow([GRU, ATTENTION], {"sliding": True}, [0, 0, 0, 1, 2, 3, 4, 5, 6]),
        slow([ATTENTION], {"context": 10}, [0] * 7 + [6, 6]),  # the cache grows from 4 to 10
    ],
)
def test_the_context_depends_on_the_model(layers, options, dropped, monkeypatch):
    if "context" in options:
        monkeypatch.setattr(language_model, "_FIRST_CAPACITY", 4)
    assert dropped_counts(*random_model(layers, 6, **options), prompt=4, steps=9) == dropped


class RunningSum(Activation):
    def function(self, x):
        return x.cumsum(1)


@pytest.mark.slow
def test_a_custom_layer_recomputes_the_window_and_a_net_that_looks_ahead_is_warned_of(caplog):
    caplog.set_level(logging.INFO, "singax")
    singax.register_layer("running_sum")(RunningSum)
    assert dropped_counts(*random_model(["running_sum"], 6), prompt=5, steps=4) == [0, 0, 1, 2]
    assert "(running_sum) has no cache" in caplog.text and "not causal" not in caplog.text
    model, weights, _ = random_model([{"name": "both_ways", "type": "attention"}], 6)
    next(model.predictions(weights, [1]))
    assert "not causal" in caplog.text and "both_ways" in caplog.text


def test_a_released_run_gives_the_text_that_it_gave():
    shutil.copytree(ROOT / "tests/promises/format-1-data/words/run", "run")
    result = cli_json("generate", "run", "--prompt", "ी", "--length", 16, "--seed", 3)
    assert result["text"] == "ी भ न भ भ भ भ प प प भ river न न river प रत"
    assert (len(result["tokens"]), result["stop_reason"]) == (16, "length")
    assert "context of 4 tokens" in result["warnings"][-1]


@pytest.mark.slow
def test_attention_on_characters_reads_the_last_length_tokens_as_in_training():
    data = {"type": "text", "path": write("text.txt", "abcdefgh" * 4), "length": 6}
    once = {"steps": 1, "batch_size": 2}
    run = train({"data": {"train": data}, "net": [EMBED, ATTENTION, *HEAD], "train": once})
    seen = []

    def spy(logits, _random):
        seen.append(logits)
        return len(seen) % 7

    ids = list(Generation(run.saved_model, "abcdef", spy, length=5).ids())
    windows = np.lib.stride_tricks.sliding_window_view(ids[:-1], 6).astype(np.int32)
    known = text.printable_ids(run.schema.vocabulary, 9)
    np.testing.assert_allclose(seen, run.predict(windows)["logits"][:, -1, known], atol=1e-5)


def learned(data, steps=120):
    net = [
        {"type": "embed", "vocab": "$data.vocab", "units": 16},
        {"type": "gru", "units": 32},
        {"type": "dense", "units": 300},  # more ids than the tokenizer has
        "softmax_loss",
    ]
    settings = {"updater": {"type": "adam", "lr": 0.03}, "train": {"steps": steps, "batch_size": 4}}
    return train({"data": {"train": data}, "net": net, **settings})


def write_rows(rows):
    write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows * 2))
    return {"type": "jsonl", "path": "rows.jsonl", "tokenizer": {"type": "bpe", "vocab": 260}}


@pytest.mark.slow
def test_a_run_on_prompts_and_answers_streams_its_answer_and_stops():
    rows = [{"prompt": "cat=", "answer": "猫"}, {"prompt": "dog=", "answer": "犬です"}]
    run = learned(write_rows(rows) | {"prompt": "prompt", "answer": "answer"})
    assert list(run.generate("dog=", temperature=0, stream=True)) == ["dog=", "犬", "で", "す"]
    assert cli("generate", "run", "--prompt", "cat=", "--top-p", 0).stdout == "cat=猫\n"
    result, vocabulary = (
        cli_json("generate", "run", "--prompt", "cat=", "--top-k", 1),
        run.schema.vocabulary,
    )
    assert (result["completion"], result["stop_reason"]) == ("猫", "end_token")
    assert result["tokens"] == [*vocabulary.encode_text("猫"), *vocabulary.tokenizer.end_tokens]
    assert (
        run.generate(result["prompt_tokens"], top_k=1) == result["prompt_tokens"] + result["tokens"]
    )
    assert max(run.generate([5], temperature=100)) < vocabulary.size < 300
    assert len(run.generate([], length=1)) == 2  # a start token stands for an empty prompt
    assert "no chat template" in refusal(run.generate, "cat=", chat=True)


@pytest.mark.slow
def test_a_run_on_chats_answers_a_prompt_as_a_message():
    def chat(question, answer):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    rows = [{"messages": chat("hi", "hello")}, {"messages": chat("bye", "so long")}]
    run = learned(write_rows(rows) | {"messages": "messages"}, steps=250)
    assert cli("generate", "run", "--prompt", "bye", "--temperature", 0).stdout == "so long\n"
    assert run.generate(chat("hi", "")[:1], temperature=0) == "hello"
    assert run.generate("bye", chat=False, length=0) == "bye"


@pytest.mark.slow
def test_a_run_on_token_ids_reads_and_writes_ids():
    np.save("ids.npy", np.arange(200) % 7)
    run = learned({"type": "tokens", "path": "ids.npy", "length": 8}, steps=40)
    assert run.generate(np.array([4, 5]), length=4, temperature=0) == [4, 5, 6, 0, 1, 2]
    result = cli("generate", "run", "--prompt", "[4, 5]", "--length", 3, "--temperature", 0)
    assert result.stdout == "4 5 6 0 1\n"
    assert "should be token ids" in refusal(run.generate, "Hello")
    assert "reads 0 to 6" in refusal(run.generate, [7])
    assert "no start token" in refusal(run.generate, "")


@pytest.mark.slow
def test_a_converted_model_follows_transformers_logits_and_its_own_end_token(caplog):
    caplog.set_level(logging.INFO, "singax")
    prompt = cases.inputs("llama-3")["input_ids"][0].tolist()
    likeliest = cases.answers("llama-3")["logits"][0].argmax(-1).tolist()
    settings = {"eos_token_id": [0, likeliest[-1]], "repetition_penalty": 1.1}
    write(cases.write_model("llama-3") / "generation_config.json", json.dumps(settings))
    assert cli("convert", "model", "--out", "converted").exit_code == 0
    run = singax.load("converted")
    for count in (1, 4):
        assert run.generate(prompt[:count], length=1, temperature=0)[-1] == likeliest[count - 1]
    assert run.generate(prompt, temperature=0) == [*prompt, likeliest[-1]]
    assert "repetition_penalty 1.1" in caplog.text
    run.generate(prompt * 2, length=1)
    assert f"the prompt has 14 tokens and the model reads {cases.LIMIT}" in caplog.text
    cli("convert", cases.write_model("distilbert-masked", "masked"), "--out", "encoder")
    assert "not a causal language model" in refusal(singax.load("encoder").generate, [4])
