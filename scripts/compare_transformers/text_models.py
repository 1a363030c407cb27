"""The outputs of each family of text models, after ``singax convert``."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from pretrained import cases
from safetensors.numpy import load_file

import singax
from compare_transformers import Result
from singax.inference.model_conversion import convert_model

MODELS = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "FacebookAI/roberta-base",
]
TEXTS = [
    "The river had risen overnight, and by morning the lower field was under a foot of water.",
    "What a dull film.",
    "Hello",
]


def architecture(config):
    return getattr(transformers, config.architectures[0])


def load(name):
    config = transformers.AutoConfig.from_pretrained(name)
    return architecture(config).from_pretrained(name, dtype=torch.float32).eval()


def outputs(model, inputs):
    with torch.no_grad():
        found = model(**{name: torch.as_tensor(array) for name, array in inputs.items()})
    return {name: value.numpy() for name, value in found.items() if torch.is_tensor(value)}


def compare(folder):
    for name in MODELS:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        model = load(name)
        convert_model(f"hf:{name}", folder / "converted")
        run = singax.load(folder / "converted")
        for what, texts in {"one row": TEXTS[:1], "padded": TEXTS}.items():
            inputs = dict(tokenizer(texts, padding=True, return_tensors="np"))
            yield Result(f"{name}, {what}", worst(run, model, inputs), 1e-4)
        shutil.rmtree(folder / "converted")


def worst(run, model, inputs):
    ours, theirs, mask = run.predict(inputs), outputs(model, inputs), inputs["attention_mask"]
    if "sentence_embedding" in ours:  # MiniLM's card: the mean of the tokens, of length 1
        summed = (theirs["last_hidden_state"] * mask[..., None]).sum(1)
        theirs["sentence_embedding"] = summed / np.linalg.norm(summed, axis=1, keepdims=True)
    assert ours.keys() == theirs.keys(), (list(ours), list(theirs))
    return max(cases.error(ours[name], theirs[name], mask) for name in theirs)


def record():
    shapes, answers = {}, {}
    for case in cases.CASES:
        with tempfile.TemporaryDirectory() as folder:
            config = transformers.AutoConfig.from_pretrained(cases.write_model(case, folder, {}))
            architecture(config)(config).save_pretrained(folder)
            saved = load_file(Path(folder) / "model.safetensors")
            shapes[case] = {name: array.shape for name, array in saved.items()}
            model = load(cases.write_model(case, folder, cases.random_weights(shapes[case])))
            answers |= {f"{case}/{k}": y for k, y in outputs(model, cases.inputs(case)).items()}
    np.savez_compressed(cases.FILE, shapes=json.dumps(shapes), **answers)
