"""The section that times greedy generation on the CPU beside Transformers."""

import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.tables import Row, Spread, Table
from benchmarks.workers import Worker

MODELS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
TOKENS = 120  # Ten times as many tokens outgrow distilgpt2's context.


def generation(rounds: int) -> Table:
    """Tokens a second beside Transformers, peak memory, and the time for ten times the tokens."""
    rows = [_measure(name, rounds, TOKENS) for name in MODELS]
    return Table(f"Greedy generation of N = {TOKENS} tokens in float32", rows)


def _measure(name: str, rounds: int, tokens: int) -> Row:
    with tempfile.TemporaryDirectory() as scratch, _worker() as ours, _worker() as theirs:
        folder = Path(scratch, "model")
        calls = {"singax": (ours, "by_singax", folder), "peer": (theirs, "by_transformers", name)}

        def generate(who: str, count: int) -> tuple[float, list[int]]:
            worker, *arguments = calls[who]
            seconds, ids = worker.call(*arguments, count)  # type: ignore[arg-type]
            return seconds / len(ids), ids

        with ThreadPoolExecutor() as pool:
            warming = pool.submit(generate, "peer", 2)
            with _worker() as converter:  # Its memory is not that of generation.
                converter.call("convert", name, folder)
            generate("singax", 2)
            warming.result()
        times: dict[str, list[float]] = {who: [] for who in calls}
        texts = set()
        for index in range(rounds):
            for who in reversed(times) if index % 2 else times:
                seconds, ids = generate(who, tokens)
                times[who].append(seconds)
                texts.add(tuple(ids))
        memory = ours.peak_memory() / theirs.peak_memory()
        long, ids = generate("singax", 10 * tokens)
    short = statistics.median(times["singax"])
    return {
        "model": name.partition("/")[2],
        "singax, tokens/s": 1 / short,
        "Transformers, tokens/s": 1 / statistics.median(times["peer"]),
        "singax / Transformers": Spread.of_ratios(times["peer"], times["singax"]),
        "same tokens": "yes" if len(texts) == 1 else "no",
        "peak memory, singax / Transformers": memory,
        "N tokens, s": short * tokens,
        "10 N tokens, s": long * len(ids) if len(ids) == 10 * tokens else "ended early",
    }


def _worker() -> closing[Worker]:
    return closing(Worker("generators", {"JAX_PLATFORMS": "cpu"}))
