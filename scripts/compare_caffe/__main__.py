"""Compare singax with real Caffe, and fail if they differ by more than the tolerance."""

import argparse
import importlib
import re
import sys
import tempfile
from pathlib import Path

from compare_caffe import families, layers, nets

TOLERANCE = 1e-4
PARTS = ("layers", "nets", "fillers", "solvers", "data")


def results(part, folder, options):
    """Run one part of the comparison, and yield each case's name and its largest error."""
    if part not in ("layers", "nets"):
        return importlib.import_module(f"compare_caffe.{part}").compare(folder)
    cases = layers.cases(options.seed, options.draws) if part == "layers" else families.cases()
    return nets.compare([case for case in cases if re.search(options.match, case.name)], folder)


def main():
    parser = argparse.ArgumentParser("scripts/compare-caffe", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all")
    parser.add_argument("--draws", type=int, default=6, help="random cases for each layer type")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--match", default="", help="a pattern that picks layers and nets by name")
    parser.add_argument("--keep", type=Path, help="a folder for the files, which then stay")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts or PARTS:
            folder, errors = (options.keep or Path(scratch)).absolute() / part, []
            folder.mkdir(parents=True, exist_ok=True)
            for name, error in results(part, folder, options):
                errors.append(error)
                failed += not error <= TOLERANCE
                print(
                    f"{'ok  ' if error <= TOLERANCE else 'FAIL'} {error:7.1e}  {name}", flush=True
                )
            print(f"{part}: {len(errors)} cases, largest error {max(errors, default=0):.1e}")
    return bool(failed)


sys.exit(main())
