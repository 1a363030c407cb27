"""The benchmark's workloads. Each is a job file, from which PyTorch's net is built too."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

LEARNING_RATE = 0.01
MOMENTUM = 0.9
BATCHES = 8
"""The number of batches of data that each framework cycles through."""

SGD = {"updater": {"type": "sgd", "lr": LEARNING_RATE, "momentum": MOMENTUM}}
GREY_IMAGES = {"data": {"train": {"type": "random", "shape": [28, 28, 1], "classes": 10}}}

JOBS = Path(__file__).parent / "jobs"
_CONFIGS = Path(__file__).parents[1] / "configs"


@dataclass(frozen=True)
class Workload:
    """A net to benchmark: a job file, and ``changes`` to it in the form of ``--set``.

    A ``batch`` of 0 stands for the job's own batch size.
    """

    name: str
    job: Path
    changes: Mapping[str, Any] = field(default_factory=dict)
    batch: int = 0


def _named(*workloads: Workload) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


MODERN = _named(
    Workload("gpt", JOBS / "gpt.yaml"),
    Workload("gpt_long", JOBS / "gpt_long.yaml"),
    Workload("gpt_vocab", JOBS / "gpt_vocab.yaml"),
    Workload("llama", JOBS / "llama.yaml"),
    Workload("vit", JOBS / "vit.yaml"),
    Workload("bert", JOBS / "bert.yaml"),
    Workload("resnet50", JOBS / "resnet50.yaml"),
    Workload("efficientnet", JOBS / "efficientnet.yaml"),
    Workload("convnext", JOBS / "convnext.yaml"),
    Workload("unet", JOBS / "unet.yaml"),
    Workload("gru", JOBS / "gru.yaml"),
)
CLASSIC = _named(
    Workload("mlp", _CONFIGS / "mlp.yaml", SGD | GREY_IMAGES),
    Workload("lenet", _CONFIGS / "lenet.yaml", SGD | GREY_IMAGES),
    Workload("cifar_quick", _CONFIGS / "cifar_quick.yaml", SGD),
    Workload("resnet20", _CONFIGS / "resnet20.yaml", SGD),
    Workload("lstm", _CONFIGS / "lstm.yaml", SGD),
)
OTHERS = _named(
    Workload("vgg", JOBS / "vgg.yaml"),
    Workload("separable", JOBS / "separable.yaml"),
    Workload("odd", JOBS / "odd.yaml"),
)
ACCELERATOR_ONLY = _named(Workload("resnet50_64", JOBS / "resnet50.yaml", batch=64))

GROUPS = {"modern": MODERN, "classic": CLASSIC, "other": OTHERS}
WORKLOADS = MODERN | CLASSIC | OTHERS | ACCELERATOR_ONLY


def chosen(word: str) -> list[Workload]:
    """The workloads that a word of ``--nets`` stands for: a net, a group of nets or a job file."""
    if word in GROUPS:
        return list(GROUPS[word].values())
    if word in WORKLOADS:
        return [WORKLOADS[word]]
    if Path(word).is_file():
        return [Workload(word, Path(word).absolute())]
    raise ValueError(
        f'"{word}" is neither a job file nor one of {", ".join([*GROUPS, *WORKLOADS])}'
    )
