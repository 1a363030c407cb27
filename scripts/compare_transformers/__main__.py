"""Compare singax with Transformers on real models, or record its answers for small random ones."""

import argparse
import importlib
import pkgutil
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
SUBJECTS = [m.name for m in pkgutil.iter_modules([str(FOLDER)]) if not m.name.startswith("_")]


def main() -> int:
    parser = argparse.ArgumentParser("scripts/compare-transformers", description=__doc__)
    parser.add_argument("subjects", nargs="*", help=f"by default all: {', '.join(SUBJECTS)}")
    parser.add_argument("--record", action="store_true", help="rewrite the tests' stored answers")
    options = parser.parse_args()
    if unknown := set(options.subjects) - set(SUBJECTS):
        parser.error(f"there is no subject {min(unknown)}")
    failed = 0
    for subject in options.subjects or SUBJECTS:
        module = importlib.import_module(f"compare_transformers.{subject}")
        if options.record and hasattr(module, "record"):
            module.record()
        elif not options.record and hasattr(module, "compare"):
            with tempfile.TemporaryDirectory() as folder:
                for what, error, limit in module.compare(Path(folder)):
                    failed += not error <= limit
                    verdict = "ok" if error <= limit else f"FAILED, over {limit:g}"
                    print(f"{subject}: {what}: {error:.1e} {verdict}", flush=True)
    return 1 if failed else 0


sys.exit(main())
