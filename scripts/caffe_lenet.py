"""Caffe's LeNet solver on an LMDB of Fashion-MNIST: the accuracy and the time of both systems.

Each time is that of the whole command, with its tests and snapshots; singax starts with an empty
cache. Caffe gets the number of threads that was fastest in a short trial.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lmdb
import numpy as np

from singax.data.sources.mnist import FashionMnist
from singax.importers.caffe.schema import SCHEMA

SOLVER = "examples/mnist/lenet_solver.prototxt"


def lay_out(examples, folder, iterations):
    """Copy Caffe's LeNet example to where its solver expects it, and write its two LMDBs."""
    target = folder / "examples/mnist"
    target.mkdir(parents=True)
    for name in ("lenet_solver.prototxt", "lenet_train_test.prototxt"):
        shutil.copyfile(examples / name, target / name)
    if iterations:
        text = (folder / SOLVER).read_text()
        (folder / SOLVER).write_text(re.sub(r"max_iter: *\d+", f"max_iter: {iterations}", text))
    datum = SCHEMA.message_class("Datum")
    for split in ("train", "test"):
        rows = FashionMnist(split=split).read()
        images, labels = (rows.columns[name][np.arange(len(rows))] for name in "xy")
        pixels = np.rint(images * 255).astype(np.uint8)
        database = lmdb.open(str(target / f"mnist_{split}_lmdb"), map_size=2**30)
        with database, database.begin(write=True) as transaction:
            for number, (image, label) in enumerate(zip(pixels, labels.tolist(), strict=True)):
                record = datum(channels=1, height=28, width=28, data=image.tobytes(), label=label)
                transaction.put(b"%08d" % number, record.SerializeToString(), append=True)


def timed(command, folder, **environment):
    started = time.perf_counter()
    done = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return time.perf_counter() - started, done


def caffe(folder, threads, *words):
    home = Path(os.environ["SINGAX_CAFFE"])
    if not (home / "caffe/bin/caffe").exists():
        sys.exit(f"there is no Caffe in {home}; scripts/compare-caffe installs it")
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    settings = dict.fromkeys(names, str(threads))
    libraries = f"{home}/caffe/lib:{home}/cv42/lib"
    return timed([home / "caffe/bin/caffe", *words], folder, LD_LIBRARY_PATH=libraries, **settings)


def train_in_caffe(folder):
    def step_ms(threads):
        net = "--model=examples/mnist/lenet_train_test.prototxt"
        log = caffe(folder, threads, "time", net, "--iterations=40")[1].stderr
        return float(re.search(r"Average Forward-Backward: ([\d.]+)", log)[1])

    cores = os.process_cpu_count() if hasattr(os, "process_cpu_count") else os.cpu_count()
    threads = min({1, min(2, cores), min(4, cores), cores}, key=step_ms)
    seconds, done = caffe(folder, threads, "train", f"--solver={SOLVER}")
    accuracy = float(re.findall(r"accuracy = ([\d.]+)", done.stderr)[-1])
    return {"accuracy": accuracy, "seconds": seconds, "threads": threads}


def train_in_singax(folder):
    command = [sys.executable, "-m", "singax", "train", SOLVER, "--out", "run", "--json"]
    seconds, done = timed(command, folder, SINGAX_CACHE=str(folder / "cache"))
    return {"accuracy": json.loads(done.stdout)["metrics"]["test"]["accuracy"], "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(prog="scripts/caffe-lenet", description=__doc__)
    parser.add_argument("examples", type=Path, help="a folder like Caffe's examples/mnist")
    parser.add_argument("--only", choices=["caffe", "singax"])
    parser.add_argument("--iterations", type=int, help="instead of the solver's; a multiple of 500")
    given = parser.parse_args()
    if given.iterations and given.iterations % 500:
        parser.error("Caffe tests only every 500 iterations")
    sides, results = {"caffe": train_in_caffe, "singax": train_in_singax}, {}
    with tempfile.TemporaryDirectory() as scratch:
        lay_out(given.examples, Path(scratch), given.iterations)
        for name in [given.only] if given.only else sides:
            results[name] = sides[name](Path(scratch))
            print(name, ", ".join(f"{k} {v:.4g}" for k, v in results[name].items()), flush=True)
    if not given.only:
        theirs, ours = results["caffe"], results["singax"]
        points = 100 * (ours["accuracy"] - theirs["accuracy"])
        print(
            f"singax: {points:+.2f} points, {theirs['seconds'] / ours['seconds']:.2f} times as fast"
        )


if __name__ == "__main__":
    main()
