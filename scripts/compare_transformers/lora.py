"""AdamW steps with LoRA against peft's, from the same adapters, and the merged export after them."""

import json
import re
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import singax
from compare_transformers import Result

NAME = "HuggingFaceTB/SmolLM2-135M"
STEPS, ROWS, LENGTH = 10, 2, 24
RANK, ALPHA, RATE, DECAY = 4, 12, 1e-3, 0.01
OURS = {
    "q_proj": "attention.query_",
    "k_proj": "attention.key_",
    "v_proj": "attention.value_",
    "o_proj": "attention.output_",
    "gate_proj": "gate.",
    "up_proj": "up.",
    "down_proj": "down.",
}


def batches():
    """Windows of the Apache licence, each with one more token for its last target."""
    text = re.sub(r"\s+", " ", (Path(__file__).parents[2] / "LICENSE").read_text())
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"]
    return np.reshape(ids[: STEPS * ROWS * (LENGTH + 1)], (STEPS, ROWS, LENGTH + 1))


def first_adapters(model):
    """peft's random ``lora_A`` matrices, under our names and in our layout."""
    return {
        f"model/layers/{found[1]}/{OURS[found[2]]}lora_a": array.detach().numpy().T.copy()
        for name, array in model.named_parameters()
        if (found := re.search(r"layers\.(\d+)\.\w+\.(\w+)\.lora_A", name))
    }


def their_losses(model, windows):
    trained = [array for array in model.parameters() if array.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, RATE, weight_decay=DECAY), []
    for batch in torch.as_tensor(windows):
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def our_run(folder, adapters, windows):
    rows = windows.reshape(-1, LENGTH + 1)
    np.savez(folder / "rows.npz", x=rows[:, :-1], y=rows[:, 1:])
    np.savez(folder / "adapters.npz", **adapters)
    lora = {"rank": RANK, "alpha": ALPHA}
    train = {"epochs": 1, "batch_size": ROWS, "shuffle": False, "display_every": 1}
    job = {
        "data": {"train": {"type": "npz", "path": str(folder / "rows.npz")}},
        "net": [
            {"name": "model", "type": "pretrained", "model": NAME, "lora": lora},
            "softmax_loss",
        ],
        "updater": {"type": "adamw", "lr": RATE, "weight_decay": DECAY},
        "train": train | {"init_from": str(folder / "adapters.npz")},
    }
    return singax.train(job, folder / "run", progress=False)


def compare(folder):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    settings = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    model, windows = peft.get_peft_model(base, settings), batches()
    run = our_run(folder, first_adapters(model), windows)
    records = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    ours = [each["metrics"]["loss"] for each in records if each["phase"] == "train"]
    error = np.abs(ours - their_losses(model, windows)).max()
    yield Result(f"{NAME}, the largest of {STEPS} differences in the loss", error, 1e-3)

    run.export(folder / "export", format="transformers")
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder / "export")
    with torch.no_grad():
        ours, theirs = (each(torch.as_tensor(windows[0])).logits for each in (exported, model))
    error = (ours - theirs).abs().max() / theirs.abs().max()
    yield Result(f"{NAME}, the logits of the merged export", error.item(), 1e-3)
