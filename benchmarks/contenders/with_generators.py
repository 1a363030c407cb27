"""Greedy generation by singax and by Transformers, from a prompt's text to the new text.

Each function gives the seconds that one call takes, and the new token ids.
"""

import functools
import time
from pathlib import Path
from typing import Any

PROMPT = "Here is a long list of the planets, the moons and the other things in the solar system:"


def by_singax(folder: Path, count: int) -> tuple[float, list[int]]:
    from singax.inference.generation import Generation, Sampler

    model, began = _run(folder).saved_model, time.perf_counter()
    generation = Generation(model, PROMPT, Sampler(temperature=0), length=count)
    "".join(generation.pieces())
    return time.perf_counter() - began, generation.tokens


def by_transformers(name: str, count: int) -> tuple[float, list[int]]:
    import torch

    (tokenizer, model), began = _pretrained(name), time.perf_counter()
    inputs = tokenizer(PROMPT, return_tensors="pt")
    options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    with torch.inference_mode():
        tokens = model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :]
    tokenizer.decode(tokens)
    return time.perf_counter() - began, tokens.tolist()


def convert(name: str, folder: Path) -> None:
    from singax.inference.model_conversion import convert_model

    convert_model(f"hf:{name}", folder)


@functools.cache
def _run(folder: Path) -> Any:
    import singax

    return singax.load(folder, overrides={"cluster.device": "cpu"})


@functools.cache
def _pretrained(name: str) -> tuple[Any, Any]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return transformers.AutoTokenizer.from_pretrained(name), model.eval()
