"""The losses of twenty AdamW steps on distilgpt2, without dropout."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers

import singax
from compare_transformers import Result
from singax.inference.model_conversion import convert_model
from singax.pretrained.hub import Repository

NAME = "distilbert/distilgpt2"
STEPS, ROWS, LENGTH = 20, 2, 32
RATE, DECAY = 1e-4, 0.01


def without_dropout(folder):
    """A copy of the model whose config.json turns dropout off, as two libraries draw other masks."""
    repository = Repository(NAME)
    config = json.loads(repository.file("config.json").read_text())
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(config | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0))
    )
    shutil.copy(repository.file("model.safetensors"), folder)
    return folder


def batches():
    """Windows of the Apache licence, each with one more token for its last target."""
    text = re.sub(r"\s+", " ", (Path(__file__).parents[2] / "LICENSE").read_text())
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"]
    return np.reshape(ids[: STEPS * ROWS * (LENGTH + 1)], (STEPS, ROWS, LENGTH + 1))


def their_losses(folder, windows):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY), []
    for batch in torch.as_tensor(windows):
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def our_losses(folder, source, windows):
    rows = windows.reshape(-1, LENGTH + 1)
    np.savez(folder / "rows.npz", input_ids=rows[:, :-1], y=rows[:, 1:])
    (folder / "data.yaml").write_text("data: {train: {type: npz, path: rows.npz}}")
    convert_model(str(source), folder / "converted")
    train = {"epochs": 1, "batch_size": ROWS, "shuffle": False, "display_every": 1}
    changes = {f"train.{key}": value for key, value in train.items()}
    changes |= {"updater.lr": RATE, "updater.weight_decay": DECAY}
    job = singax.load_job(folder / "converted", changes, data=folder / "data.yaml")
    singax.train(job, folder / "run", progress=False)
    records = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return np.array([each["metrics"]["loss"] for each in records if each["phase"] == "train"])


def compare(folder):
    source, windows = without_dropout(folder / "model"), batches()
    ours, theirs = our_losses(folder, source, windows), their_losses(source, windows)
    yield Result(f"{NAME}, the largest of {STEPS} differences", np.abs(ours - theirs).max(), 1e-3)
