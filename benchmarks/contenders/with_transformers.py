"""Benchmarks Transformers on PyTorch, in a plain loop, which is faster than its Trainer."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.contenders import Run, timed, typical
from benchmarks.contenders.with_torch import tuned, waiting
from benchmarks.workloads import Workload


@contextmanager
def fine_tuning(
    workload: Workload,
    device: str,
    *,
    batches: int,
    model: str,
    classes: int,
    length: int,
    batch_size: int,
    lr: float,
    lora: int | None,
    compiled: bool = False,
) -> Iterator[Run]:
    """Train on some typical batches of an epoch. With no ``classes``, it is a language model."""
    target = tuned(device)
    net = _net(model, classes, lora).to(target).train()
    trainable = [parameter for parameter in net.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr, fused=True)
    forward = torch.compile(net, dynamic=True) if compiled else net
    epoch = _epoch(Path(workload.changes["data.train.path"]), model, classes, length, batch_size)
    tokens = [int(batch["attention_mask"].sum()) for batch in epoch]

    def step(batch: Any) -> None:
        forward(**batch.to(target)).loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    chosen = itertools.cycle([epoch[number] for number in typical(tokens, batches)])
    step(next(chosen))  # so that the optimizer has its state when the longest batch comes
    step(epoch[tokens.index(max(tokens))])
    yield timed(lambda: step(next(chosen)), waiting(target))


def _net(model: str, classes: int, lora: int | None) -> Any:
    options: dict[str, Any] = {"attn_implementation": "sdpa", "dtype": torch.float32}
    if classes:
        loader = transformers.AutoModelForSequenceClassification
        net = loader.from_pretrained(model, num_labels=classes, **options)
    else:
        net = transformers.AutoModelForCausalLM.from_pretrained(model, use_cache=False, **options)
    if lora is None:
        return net
    import peft

    task = "SEQ_CLS" if classes else "CAUSAL_LM"
    settings = peft.LoraConfig(
        task_type=task, r=lora, target_modules="all-linear", fan_in_fan_out=not classes
    )
    return peft.get_peft_model(net, settings)


def _epoch(path: Path, model: str, classes: int, length: int, batch_size: int) -> list[Any]:
    """An epoch's batches as the Trainer groups them by length, each padded to its longest row."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
    rows = tokenizer(texts, truncation=True, max_length=length)["input_ids"]
    seeded = torch.Generator().manual_seed(0)
    order = get_length_grouped_indices(list(map(len, rows)), batch_size, generator=seeded)
    epoch = []
    for numbers in torch.tensor(order).split(batch_size):
        batch = tokenizer.pad({"input_ids": [rows[n] for n in numbers]}, return_tensors="pt")
        next_tokens = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        batch["labels"] = numbers % classes if classes else next_tokens
        epoch.append(batch)
    return epoch
