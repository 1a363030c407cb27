"""Arrays of token ids of any length, in `predict` and in exported models, against Transformers."""

import json

import jax
import numpy as np
import onnxruntime
import pytest
from pretrained import cases
from small_jobs import refusal, slow, train, write

import singax
from singax.inference.model_conversion import convert_model


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    runs = {}

    def run_of(case):
        if case not in runs:
            folder = tmp_path_factory.mktemp(case)
            convert_model(cases.write_model(case, folder / "model"), folder / "converted")
            runs[case] = singax.load(folder / "converted")
        return runs[case]

    return run_of


def padded_on_the_left(arrays):
    shifts = max(cases.LENGTHS) - np.array(cases.LENGTHS)
    return {
        k: np.stack([np.roll(*pair, axis=0) for pair in zip(v, shifts, strict=True)])
        if v.ndim > 1
        else v
        for k, v in arrays.items()
    }


def test_every_form_of_ids_gives_the_same_outputs_as_long_as_the_input(converted, tmp_path):
    run, given = converted("bert-tags"), cases.inputs("bert-tags")
    ids, mask = given["input_ids"], given["attention_mask"]
    logits = run.predict(given)["logits"]
    assert cases.error(logits, cases.answers("bert-tags")["logits"], mask) < 1e-5
    assert not logits[mask == 0].any()
    left = run.predict(padded_on_the_left(given))
    np.testing.assert_allclose(
        left["logits"], padded_on_the_left({"y": logits})["y"], rtol=0, atol=1e-5
    )
    plain = run.predict(given | {"token_type_ids": 0 * ids})["logits"]
    np.savez(tmp_path / "ids.npz", input_ids=ids, attention_mask=mask)
    lists = [row[:length].tolist() for row, length in zip(ids, cases.LENGTHS, strict=True)]
    for form in (lists, {"input_ids": lists}, np.where(mask, ids, -1), tmp_path / "ids.npz"):
        np.testing.assert_array_equal(run.predict(form)["logits"], plain)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.ones((1, 13), int), "has 13 tokens in a row, and the model takes at most 12"),
        ([5, 6], "should be whole numbers of shape [rows, length]"),
        ([[5, 29]], "holds 29, but the net reads only 0 to 28"),
        ([[5, 1.5]], "1.5"),
        ([[5, -2]], "-2"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1, 2]]}, "attention_mask holds 2, not 0 or 1"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1]]}, "is [1, 1], and the ids are [1, 2]"),
    ],
)
def test_wrong_ids_are_refused(converted, given, message):
    assert message in refusal(converted("bert-tags").predict, given)


@pytest.mark.parametrize(
    "case",
    ["bert-tags", *map(slow, ["gpt2", "llama-3", "distilbert-spans"])],
)
def test_onnx_agrees_with_transformers_at_any_length_and_padding(converted, case, tmp_path):
    (path,) = converted(case).export(tmp_path / "model.onnx")
    session, answers = onnxruntime.InferenceSession(path), cases.answers(case)
    given = {name: ids.astype(np.int32) for name, ids in cases.inputs(case).items()}
    assert {x.name: x.shape for x in session.get_inputs()} == {
        name: ["batch", "length"] for name in given
    }
    mask, names = given["attention_mask"], list(answers)
    left, alone = padded_on_the_left(given), {name: ids[1:2, :4] for name, ids in given.items()}
    for name, *ours in zip(
        names, *(session.run(names, x) for x in (given, left, alone)), strict=True
    ):
        theirs, by_position = answers[name], answers[name].shape[:2] == mask.shape
        assert cases.error(ours[0], theirs, mask) < 1e-5
        moved = padded_on_the_left({name: theirs})[name] if by_position else theirs
        assert cases.error(ours[1], moved, left["attention_mask"]) < 1e-5
        row = theirs[1:2, :4] if by_position else theirs[1:2]
        assert cases.error(ours[2], row, alone["attention_mask"]) < 1e-5


@pytest.mark.slow
def test_stablehlo_takes_any_length(converted, tmp_path):
    path, _ = converted("llama-3").export(tmp_path / "model.stablehlo")
    given = {name: ids.astype(np.int32) for name, ids in cases.inputs("llama-3").items()}
    logits = np.asarray(jax.export.deserialize(bytearray(path.read_bytes())).call(given)["logits"])
    assert cases.error(logits, cases.answers("llama-3")["logits"], given["attention_mask"]) < 1e-5


JOB = """\
data:
  train: {type: csv, path: rows.csv, text: text, label: label, length: 16,
          tokenizer: {type: bpe, vocab: 280}}
train: {steps: 1, batch_size: 2}
net:
  - {type: embed, vocab: $data.vocab, units: 4}
  - {type: position_embed, mode: sinusoidal}
  - {type: gru, units: 3}
  - {type: POOL}
  - {name: logits, type: dense, units: 2}
  - softmax_loss
"""


@pytest.mark.slow
@pytest.mark.parametrize(("pool", "length"), [("last", "length"), ("flatten", 16)])
def test_an_exported_run_carries_its_tokenizer(pool, length, tmp_path, monkeypatch, caplog):
    from tokenizers import Tokenizer

    monkeypatch.chdir(tmp_path)
    texts = ["a cat", "the dog and the cat " * 9]
    write("rows.csv", "text,label\n" + "".join(f"{text},{text[0]}\n" for text in texts))
    run = train(write("job.yaml", JOB.replace("POOL", pool)))
    session = onnxruntime.InferenceSession(run.export("model.onnx")[0])
    assert session.get_inputs()[0].shape == ["batch", length]
    assert ("needs a fixed length" in caplog.text) == (length == 16)
    metadata = session.get_modelmeta().custom_metadata_map
    tokenizer, about = Tokenizer.from_str(metadata["tokenizer"]), json.loads(metadata["inputs"])
    rows = [encoded.ids for encoded in tokenizer.encode_batch(texts)]
    x = np.int32([ids + [about["x"]["padding"]] * (16 - len(ids)) for ids in rows])
    (logits,) = session.run(None, {"x": x})
    np.testing.assert_allclose(logits, run.predict(texts)["logits"], atol=1e-5)
