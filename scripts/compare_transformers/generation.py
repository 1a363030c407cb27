"""Greedy text, and the tokens that top-k and top-p keep."""

import shutil

import numpy as np
import torch
import transformers

import singax
from compare_transformers import Result

MODELS = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
PROMPTS = {
    "a short prompt": "The river had risen overnight, and",
    "one token": "Hello",
    "characters of several bytes": "東京は日本の首都です。大阪は",
    "a long prompt": " ".join(f"{n} and {n} make {2 * n}." for n in range(1, 50)),
}
LENGTH = 60


def compare(folder):
    from singax.inference.model_conversion import convert_model

    yield Result("top-k and top-p, tokens that differ", filters(), 0)
    for name in MODELS:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        convert_model(f"hf:{name}", folder / "converted")
        run, chat = singax.load(folder / "converted"), name.endswith("Instruct")
        for what, prompt in (
            {"a chat": "What is the capital of Peru?"} if chat else PROMPTS
        ).items():
            ours = run.generate(prompt, length=LENGTH, temperature=0, chat=chat)
            theirs = greedy(model, tokenizer, prompt, chat)
            yield Result(f"{name}, {what}, texts that differ", ours != theirs, 0)
        shutil.rmtree(folder / "converted")


def greedy(model, tokenizer, prompt, chat):
    if chat:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt, add_special_tokens=not chat, return_tensors="pt")
    options = {"max_new_tokens": LENGTH, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    (ids,) = model.generate(**inputs, **options)
    shown = ids[inputs["input_ids"].shape[1] :] if chat else ids
    return tokenizer.decode(shown, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def filters():
    from singax.inference.generation import Sampler

    random, different = np.random.default_rng(0), 0
    for _ in range(200):
        logits = random.normal(0, 2, 500).astype(np.float32)
        settings = random.uniform(0.3, 2), int(random.integers(1, 600)), random.uniform()
        warpers = (
            transformers.TemperatureLogitsWarper,
            transformers.TopKLogitsWarper,
            transformers.TopPLogitsWarper,
        )
        scores = torch.tensor(logits[None], dtype=torch.float64)
        for warper, setting in zip(warpers, settings, strict=True):
            scores = warper(setting)(None, scores)
        different += np.sum(Sampler(*settings).kept(logits) != scores[0].isfinite().numpy())
    return different
