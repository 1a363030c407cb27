"""What Transformers computes from the folders of ``singax export --format transformers``."""

import csv
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch
import transformers
from pretrained import cases, texts
from safetensors.numpy import load_file

import singax
from compare_transformers import Result
from compare_transformers.text_models import MODELS, TEXTS, architecture, outputs, worst
from singax.inference.model_conversion import convert_model

FINE_TUNED = {
    "sentence-transformers/all-MiniLM-L6-v2": [{"lora": 8}, {"output": "pooled"}],
    "distilbert/distilbert-base-uncased": [{"lora": 8}],
    "FacebookAI/roberta-base": [{"frozen": True}],
    "distilbert/distilgpt2": [{"lora": 8}],
}


def compare(folder):
    for number, (check, *arguments) in enumerate(checks()):
        (scratch := folder / str(number)).mkdir()
        with chdir(scratch):
            error = check(*arguments)
        shutil.rmtree(scratch)
        yield Result(f"{check.__name__} {' '.join(map(str, arguments))}", error, 1e-4)


def checks():
    yield from ((converted_case, case) for case in cases.CASES)
    yield from ((fine_tuned_case, name) for name in texts.FINE_TUNED)
    yield from ((converted, name) for name in MODELS)
    yield from ((fine_tuned, name, keys) for name, each in FINE_TUNED.items() for keys in each)


def exported(run):
    """Export a run and load it, with no weight missing or left over."""
    run.export("back", format="transformers")
    kind = architecture(transformers.AutoConfig.from_pretrained("back"))
    model, report = kind.from_pretrained("back", output_loading_info=True)
    assert not any(report.values()), report
    assert model.dtype == torch.float32
    return model.eval()


def converted_case(case):
    convert_model(str(cases.write_model(case)), Path("converted"))
    inputs, answers = cases.inputs(case), cases.answers(case)
    found = outputs(exported(singax.load("converted")), inputs)
    return max(cases.error(found[k], answers[k], inputs["attention_mask"]) for k in answers)


def converted(name):
    convert_model(f"hf:{name}", Path("converted"))
    run = singax.load("converted")
    model = exported(run)
    return worst(run, model, tokenized(TEXTS))


def fine_tuned_case(name):
    return difference(texts.fine_tune(name), texts.new_texts(name))


def fine_tuned(name, keys):
    job = texts.write_job({"model": name, **keys}, source={"path": "texts.csv", "length": 32})
    with Path("texts.csv").open("w") as file:
        csv.writer(file).writerows(
            [("review", "mood"), *2 * [*zip(TEXTS, texts.MOODS, strict=True)]]
        )
    return difference(singax.train(job, "run", progress=False), TEXTS)


def tokenized(rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained("back")
    if tokenizer.pad_token is None:  # a language model, whose padding is masked
        tokenizer.pad_token = tokenizer.eos_token
    pairs = isinstance(rows[0], tuple)
    return dict(tokenizer(rows, padding=True, return_token_type_ids=pairs, return_tensors="np"))


def difference(run, rows):
    """Between a run's predictions and those of its export, each from the raw text."""
    model, (ours,) = exported(run), run.predict(rows).values()
    inputs = tokenized(rows)
    found, mask = outputs(model, inputs), inputs["attention_mask"]
    if "logits" in found:
        return cases.error(ours, found["logits"], mask if ours.ndim == 3 else np.zeros(0))
    dense = load_file("back/2_Dense/model.safetensors")
    mean = (found["last_hidden_state"] * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    return cases.error(ours, mean @ dense["linear.weight"].T + dense["linear.bias"], np.zeros(0))
