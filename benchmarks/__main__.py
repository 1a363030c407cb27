"""Time singax beside PyTorch, ONNX Runtime and Flax, and print Markdown tables."""

import argparse
import json
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from benchmarks.plan import Plan
from benchmarks.sections import SECTIONS
from benchmarks.tables import Table
from benchmarks.workers import Pool
from benchmarks.workloads import GROUPS, WORKLOADS, Workload, chosen
from singax.base.errors import InputError
from singax.base.files import cache_folder

_PACKAGES = (
    "singax",
    "jax",
    "flax",
    "torch",
    "transformers",
    "peft",
    "onnxruntime",
    "onnxruntime-gpu",
)


def main() -> None:
    parser = _parser()
    options = vars(parser.parse_args())
    names, as_json = options.pop("sections"), options.pop("json")
    nets = _nets(parser, options["nets"] or ())
    markdown, tables = sys.stderr if as_json else sys.stdout, {}
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "benchmark" / "inductor"))
    with tempfile.TemporaryDirectory() as scratch, closing(Pool()) as pool:
        options["device"], machine = _machine(pool, options["device"])
        plan = Plan(**options | {"nets": nets}, pool=pool, scratch=Path(scratch))
        print(f"{machine}; {plan.rounds} rounds.\n", file=markdown, flush=True)
        for name in names:
            table = _measured(name, plan)
            tables[name] = asdict(table)
            if table.rows or table.notes:
                print(table.markdown(), file=markdown, flush=True)
    if as_json:
        print(json.dumps({"machine": machine, "options": options, "sections": tables}))


def _nets(parser: argparse.ArgumentParser, words: Sequence[str]) -> list[Workload]:
    try:
        return list({net.name: net for word in words for net in chosen(word)}.values())
    except ValueError as error:
        parser.error(f"argument --nets: {error}")


def _measured(section: str, plan: Plan) -> Table:
    print(section, file=sys.stderr)
    try:
        return SECTIONS[section](plan)
    except InputError as error:  # such as a data set that cannot be downloaded
        return Table(section, [], [f"Skipped: {error}"])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="by default, all")
    nets = f"nets ({', '.join(WORKLOADS)}), groups ({', '.join(GROUPS)}) or job files"
    add("--nets", nargs="+", help=f"{nets}; by default, each section's usual ones")
    add("--rounds", type=_positive(int), default=7, help="turns of each contender (%(default)s)")
    add("--seconds", type=_positive(float), default=0.3, help="length of a turn (%(default)s)")
    add("--batch", type=_positive(int), help="in place of each net's usual training batch")
    add("--device", choices=["cpu", "gpu"], help="by default, a GPU if JAX finds one")
    add("--no-compile", dest="compile", action="store_false", help="leave out torch.compile")
    add("--json", action="store_true", help="print one JSON object, and the tables on stderr")
    return parser


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not 0 < (number := kind(text)) < float("inf"):
            raise ValueError(text)
        return number

    return positive


def _machine(pool: Pool, wanted: str | None) -> tuple[str, str]:
    """The kind of device to benchmark on, and a line describing the hardware and versions."""
    # The contenders share one GPU, of which each JAX process would otherwise claim most.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if wanted == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    device, detail = pool.worker("singax").call("hardware")
    if wanted not in (None, device):
        sys.exit('JAX finds no GPU; on a machine that has one, run pip install ".[cuda]"')
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return device, f"{_processor()}, {cores} cores, {detail}; {', '.join(versions)}"


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


if __name__ == "__main__":
    main()
