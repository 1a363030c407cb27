"""The sections that fine-tune pretrained models on texts of different lengths, against Transformers."""

import json
import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.plan import Plan, shown
from benchmarks.speed import KEPT_HEAP, keep_fastest
from benchmarks.tables import Row, Table, compared
from benchmarks.workers import Contender, Pool, alternate
from benchmarks.workloads import JOBS, Workload

_ROWS = 4096
_SPREAD = 0.6
"""The standard deviation of the logarithm of a text's length."""
_WORDS = """
the of and to in is was for on as with by at from that it his an were are which this be or has had
not first one their its new after but who they have her she two been other when there all during
into school time may years more most only over city some world would where later up such used many
can state about national out known university united then made water house music film people
""".split()  # noqa: SIM905 (each is one token for both models)


@dataclass(frozen=True)
class Task:
    """A model to fine-tune, and its made-up texts.

    Attributes:
        job: The name of its file in ``jobs``.
        words: The median length of a text.
        steps: The number of batches in a timed turn.
        lora: The rank of the adapters, or None to train all weights.
    """

    name: str
    job: str
    words: int
    steps: int
    lora: int | None = None


_MINILM = Task("MiniLM, 4 classes", "minilm.yaml", words=40, steps=4)
_GPT2 = Task("distilgpt2", "distilgpt2.yaml", words=56, steps=3)


def fine_tuning(plan: Plan) -> Table:
    """Time a step of full fine-tuning, and measure its peak memory."""
    return _table("Fine-tuning", plan, [_MINILM, _GPT2])


def lora(plan: Plan) -> Table:
    """The same with LoRA, against peft."""
    tasks = [replace(task, lora=8) for task in (_MINILM, _GPT2)]
    return _table("Fine-tuning with LoRA", plan, tasks)


def _table(title: str, plan: Plan, tasks: Iterable[Task]) -> Table:
    return Table(title, [] if plan.nets else [shown(_row(plan, task)) for task in tasks])


def _row(plan: Plan, task: Task) -> Row:
    print(f"  {task.name}", file=sys.stderr)
    texts = _write_texts(plan.scratch / "texts.jsonl", task.words)
    changes = {"data.train.path": str(texts), "net.model.lora": task.lora}
    workload = Workload(task.name, JOBS / task.job, changes, plan.batch or 0)
    ours = Contender("singax", "fine_tuning", workload, {"batches": task.steps}, task.steps)
    recipe = plan.pool.worker("singax").call("recipe", workload)
    theirs = replace(
        ours, framework="transformers", options={**ours.options, **recipe, "lora": task.lora}
    )
    settings = {"eager": theirs}
    if plan.compile:
        settings["compiled"] = replace(theirs, options={**theirs.options, "compiled": True})
    contenders = {"singax": ours, **settings}
    if plan.device == "cpu":
        contenders["Transformers, heap kept"] = replace(theirs, environment=KEPT_HEAP)
    # New processes, so that each one's peak memory is that of this task.
    with closing(Pool()) as pool:
        workers = pool.start(contenders, plan.device)
        measured = {"singax": workers["singax"], "Transformers": workers.get("eager")}
        ranking = keep_fastest(plan, workers, settings, "Transformers")
        in_order = {"singax": workers.pop("singax"), **dict(sorted(workers.items()))}
        times = alternate(in_order, plan.rounds, plan.seconds)
        peaks = {
            f"{k} MiB": worker.peak_memory() / 2**20 for k, worker in measured.items() if worker
        }
    with closing(Pool()) as pool:
        pool.worker("singax").call("whole_run", workload)
        peaks["singax train MiB"] = pool.worker("singax").peak_memory() / 2**20
    setting: Row = {"best setting": ranking[0]} if plan.compile and ranking else {}
    return {"model": task.name, **compared(times), **setting, **peaks}


def _write_texts(path: Path, words: int) -> Path:
    """Write labelled texts with log-normal lengths, as those of reviews or news items roughly are."""
    random = np.random.RandomState(0)
    lengths = np.ceil(random.lognormal(np.log(words), _SPREAD, _ROWS)).astype(int)
    rows = (
        {"text": " ".join(random.choice(_WORDS, length)), "label": f"class {index % 4}"}
        for index, length in enumerate(lengths)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
