"""Whatever happens to a job file, the answer is a job or an error that says where.

SINGAX_MUTATIONS sets how many mutants each example gets.
"""

import cProfile
import os
import pstats
import random
from pathlib import Path

import pytest
from mutations import mutant
from small_jobs import ROOT, cli, copy_examples, example_shapes, write

import singax
from singax.data.sources import mnist
from singax.prepare import prepare

EXAMPLES = sorted(ROOT.glob("configs/*.yaml"))


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_a_mutant_is_a_job_or_a_located_error(path, monkeypatch):
    monkeypatch.setattr(mnist, "SYSTEM_FOLDER", Path("absent"))  # or each mutant would read it
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # for a mutated name
    copy_examples()
    original, rng = singax.load_job(f"configs/{path.name}"), random.Random(path.name)
    offline = original.data.train.type_name in ("digits", "random")

    def check(path):
        job = singax.load_job(path)
        return prepare(job) if offline else singax.compile(job, example_shapes(original))

    check(f"configs/{path.name}")
    refused = 0
    for _ in range(int(os.environ.get("SINGAX_MUTATIONS", 8))):
        Path("configs/mutant.yaml").write_text(text := mutant(path.read_text(), rng))
        try:
            check("configs/mutant.yaml")
        except singax.InputError as error:
            refused += 1
            assert all(problem.position for problem in error.problems), f"{error}\n{text}"
        except Exception as error:
            raise AssertionError(text) from error
    assert refused


@pytest.mark.slow
def test_the_work_of_check_grows_with_the_layers_and_no_faster():
    def calls(blocks):
        job = write(
            "deep.yaml",
            f"""\
            data: {{train: {{type: random, shape: [8], classes: 8, rows: 64}}}}
            blocks:
              step:
                - {{type: dense, units: 8}}
                - batch_norm
                - {{name: bent, type: relu}}
                - {{type: add, from: [bent, input]}}
            net: [{{type: step, repeat: {blocks}}}, softmax_loss]
            train: {{steps: 1}}
            """,
        )
        with cProfile.Profile() as profile:
            assert cli("check", job).exit_code == 0
        return pstats.Stats(profile).total_calls

    _, few, hundreds, thousand = map(calls, (2, 2, 50, 250))
    assert thousand - few < 5.5 * (hundreds - few)
