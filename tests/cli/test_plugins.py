"""Plug-ins on the command line: a forgotten one, the flag's place, and errors inside one."""

import json

import pytest
from small_jobs import JOB, cli, cli_json, write, write_job

from singax.base.trust import is_trusted
from singax.processes.children import singax_argv

LAYER = """\
import singax

@singax.register_layer("mine")
class Mine(singax.layers.Activation):
    def function(self, x):
        return 2 * x
"""
SOURCE = """\
import singax

@singax.register_source("mine")
class Mine(singax.data.Source):
    def read(self):
        return {}["x"]
"""
USES_LAYER = JOB.replace("{type: tanh}", "mine\n  - mine")


@pytest.mark.parametrize(
    "old, new, line",
    [
        ("{type: tanh}", "mine\n  - {type: mine, size: 2}", 6),
        ("{type: tanh}", "tanh2", 6),
        ("type: softmax_loss", "type: mine", 9),
        ("type: sgd", "type: mine", 11),
        ("type: npz, path: train.npz", "type: mine", 2),
        ("test.npz}", "test.npz}\n  transforms:\n    - normalise\n    - mine", 6),
    ],
)
def test_an_unknown_type_is_one_error_at_its_line_that_mentions_the_flag(old, new, line):
    message = cli("check", write_job(JOB.replace(old, new))).stderr
    assert message.startswith(f"job.yaml:{line}: ") and message.count("job.yaml") == 1
    assert message.count("--plugin") == 1


def test_a_bare_word_in_a_block_has_its_own_line():
    job = write_job(
        JOB.replace("{type: tanh}", "two") + "blocks:\n  two:\n    - relu\n    - conv\n"
    )
    assert cli("check", job).stderr.startswith('job.yaml:16: layer "two/conv"')


@pytest.mark.slow
def test_a_run_whose_plugin_is_forgotten_says_so():
    write_job(USES_LAYER), write("mine.py", LAYER)
    del_layer = "import singax\ndel singax.layers.LAYERS._members['mine']"
    cli_json("train", "job.yaml", "--plugin", "mine.py", "--out=run", "--set=train.steps=1")
    result = cli("eval", "run", "--plugin", write("forget.py", del_layer))
    assert result.exit_code == 2 and result.stderr.count("--plugin") == 1
    assert "--plugin" in cli_json("report", "run")["warnings"][0]


def test_the_flags_work_on_both_sides_of_the_command_and_reach_child_processes():
    write("mine.py", LAYER + "print('loaded')"), write("other.py", "")
    words = "--plugin mine.py check job.yaml --plugin other.py --plugin mine.py --trust --json"
    write_job(USES_LAYER)
    result = cli(*words.split())
    assert json.loads(result.stdout)["steps"] == 15 and result.stderr.count("loaded") == 1
    assert singax_argv()[-3:] == ["--plugin=mine.py", "--plugin=other.py", "--trust"]
    cli("runs")
    assert not is_trusted()


@pytest.mark.parametrize(
    "code, line, cause",
    [
        (LAYER.replace("(self, x):", "(self, x)"), 5, "SyntaxError"),
        ("\nimport not_installed", 2, "ModuleNotFoundError"),
        (LAYER.replace('"mine"', '"relu"'), 3, '"relu" is taken'),
        (LAYER.replace("2 * x", "twice(x)"), 6, "NameError"),
        (LAYER.replace("2 * x", "x @ x"), 6, "TypeError"),
        (SOURCE, 6, "KeyError"),
    ],
)
def test_an_error_in_a_plugin_names_its_line_and_has_no_traceback(code, line, cause):
    source = JOB.replace("type: npz, path: train.npz", "type: mine")
    job = write_job(source if code is SOURCE else USES_LAYER)
    result = cli("--plugin", write("mine.py", code), "check", job, "--json")
    error = json.loads(result.stdout)["error"]
    assert result.exit_code == 2 and f"mine.py:{line}: " in error and cause in error


@pytest.mark.parametrize(
    "code, cause",
    [
        (LAYER.replace("return ", ""), 'job.yaml:6: layer "mine" (mine): its plug-in failed'),
        (LAYER.replace("function", "other"), 'job.yaml:6: layer "mine" (mine): its plug-in failed'),
        (SOURCE.replace("read", "other"), "must define read"),
        (SOURCE.replace('{}["x"]', "None"), "Mine.read should return arrays"),
        (SOURCE.replace('{}["x"]', 'open("gone")'), "mine.py:6: the plug-in raised FileNotFound"),
    ],
)
def test_an_unfinished_plugin_is_explained(code, cause):
    source = JOB.replace("type: npz, path: train.npz", "type: mine")
    job = write_job(source if "Source" in code else USES_LAYER)
    result = cli("train", job, "--plugin", write("mine.py", code))
    assert result.exit_code == 2 and cause in result.stderr
