"""Running real Caffe. It has a Python of its own, 3.6, so the two sides talk through files."""

import os
import subprocess
from pathlib import Path


def run_in_caffe(script, *arguments):
    home = Path(os.environ["SINGAX_CAFFE"])
    environment = os.environ | {
        "LD_LIBRARY_PATH": f"{home}/caffe/lib:{home}/cv42/lib",
        "PYTHONPATH": "",
        "GLOG_minloglevel": "2",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [home / "caffe/bin/python", script, *arguments]
    subprocess.run(list(map(str, command)), env=environment, check=True)
