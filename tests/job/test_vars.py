import math
import random
from fractions import Fraction
from pathlib import Path

import pytest
from small_jobs import cli, refusal, write

import singax

HEAD = "data: {train: {type: random, shape: [4]}}\ntrain: {epochs: 1}\n"


def load(text, overrides=(), head=HEAD):
    return singax.load_job(write("job.yaml", head + text), overrides)


def units(job):
    return {node.name: node.layer.units for node in job.net if hasattr(node.layer, "units")}


def sized(expression, variables="a: 6"):
    return f'vars: {{{variables}}}\nnet: [{{name: fc, type: dense, units: "{expression}"}}]\n'


def test_vars_reach_every_section_and_give_the_job_that_is_written_out():
    job = load(
        """
vars: {n: 4, twice: "${2 * n}", rate: 1e-3, kind: relu, shape: [$n, 2], plan: {type: cosine}}
name: "net-${n}x${twice}"
data: {train: {type: random, shape: $shape}}
net: [{name: fc, type: dense, units: $twice, repeat: "${n // 2}"}, $kind]
updater: {type: adam, lr: "${rate / 4}", schedule: $plan}
train: {steps: "${1e3 * n}"}
cluster: {mesh: {data: "${n / n}"}}
""",
        head="",
    )
    assert job == load(
        """
name: net-4x8
data: {train: {type: random, shape: [4, 2]}}
net: [{name: fc, type: dense, units: 8, repeat: 2}, relu]
updater: {type: adam, lr: 0.00025, schedule: cosine}
train: {steps: 4000}
cluster: {mesh: {data: 1}}
""",
        head="",
    )


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("${a / 2}", 3),
        ("${8 / 3 * a}", 16),
        ("${0.1 * 5 * a}", 3),
        ("${ $a ** 2 - a % 4 }", 34),
        ("${-(1 - a)}", 5),
        ("${sqrt(a * 24)}", 12),
        ("${max(1, a // 64)}", 1),
        ("${4 * ceil(a / 4) + floor(a / 4) + round(a / 7)}", 10),
    ],
)
def test_arithmetic_gives_whole_numbers_where_it_can(expression, expected):
    assert units(load(sized(expression))) == {"fc": expected}


def test_a_fraction_stays_exact_from_one_variable_to_the_next():
    assert units(load(sized("${third * 3}", 'lambda: 8, third: "${lambda / 3}"'))) == {"fc": 8}


def test_random_arithmetic_agrees_with_python():
    draw = random.Random(0)

    def expression(depth):
        if not depth:
            return draw.choice(["a", "b"])
        return f"({expression(depth - 1)} {draw.choice('+-*/')} {expression(depth - 1)})"

    for _ in range(30):
        text = f"abs({expression(3)}) + a + b"
        job = f'vars: {{a: 7, b: 0.3}}\nnet: [relu]\nupdater: {{type: sgd, lr: "${{{text}}}"}}'
        try:
            expected = eval(text, {"a": Fraction(7), "b": Fraction(3, 10)})
        except ZeroDivisionError:
            assert "divides by zero" in refusal(load, job)
        else:
            assert math.isclose(load(job).updater.lr, expected, rel_tol=1e-15)


BOMB = ", ".join(f"v{i + 1}: [{', '.join([f'$v{i}'] * 10)}]" for i in range(9))
CHAIN = ", ".join(f"v{i}: $v{i + 1}" for i in range(400))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (sized("${a / 0}"), "job.yaml:4: ${a / 0}: it divides by zero"),
        (sized("${a / 4}"), 'units should be a whole number, not "1.5"'),
        (sized("$widht", "width: 3"), 'did you mean "width"?'),
        (sized("$a", "a: $b, b: $a"), 'job.yaml:3: "a" depends on itself: a -> b -> a'),
        (sized("$a", "a: 1, b: 2"), 'job.yaml:3: the variable "b" is never used'),
        (sized("${2 * a}", "a: relu"), 'a is "relu", and arithmetic needs a number'),
        (sized("${a ** 9 ** 9 ** 9}"), "past the limit"),
        (sized("${2 * a}", "a: 1e999"), "past the limit"),
        (sized("${(-a) ** 0.5}"), "root of a negative number"),
        (sized("${a ^ 2}"), "a ** b"),
        (sized("${a # 2}"), "this is not arithmetic"),
        (sized("${a.real}"), "this is not arithmetic"),
        (sized("${open(a)}"), 'there is no function "open"'),
        (sized("${" + "-" * 5000 + "a}"), "at most 200 characters"),
        (sized("$v9", f"v0: 1, {BOMB}"), "over 500,000 values"),
        (sized("$v0", f"{CHAIN}, v400: 1"), "over 100 deep"),
        (sized("$data", "data: 1"), 'cannot be called "data"'),
        ("vars: {a: 1}\nnet: [{type: dense, units: ${a}}]", "arithmetic needs quotes"),
        ("net: [{type: dense, units: $a}]", "to use a variable, declare it"),
        ('net: [{type: dense, units: "${2 * a}"}]', "to use a variable, declare it"),
        (sized("$a * 4"), "job.yaml:4: $a * 4: a variable needs braces"),
        (sized("$a") + "\nname: run-$a", 'write "a-${a}" for a text'),
        (sized("$vars.a"), "a variable needs braces"),
        (sized("${vars.a}"), 'without "vars."'),
        (sized("${a} * 4"), "inside one pair of braces"),
        ("net: [{type: dense, units: $data.classes + 1}]", "inside one pair of braces"),
        (sized("$a") + "\na: 3", 'did you mean "vars.a"?'),
        ("net: [relu]\nparams: [{match: *.bias, lr_mult: 2}]", "starts with * needs quotes"),
        ("vars: [a]\nnet: [relu]", "vars should be a mapping"),
    ],
    ids=lambda text: text[-30:],
)
def test_mistakes_are_named(text, message):
    assert message in refusal(load, text)


def test_a_mistake_in_a_variable_is_reported_once():
    text = 'vars: {a: "${1 / 0}", b: $a}\nnet: [{type: dense, units: $a}, {type: dense, units: $b}]'
    assert refusal(load, text).count("divides by zero") == 1


def test_arguments_hide_vars_and_work_in_arithmetic():
    job = load(
        """
vars: {width: 8, depth: 2}
blocks:
  inner: [{name: fc, type: dense, units: $width}]
  mlp:
    args: {width: $width, hidden: "${4 * width}"}
    layers:
      - {name: up, type: dense, units: $hidden}
      - {name: down, type: dense, units: "${width + depth}"}
      - inner
net: [{name: a, type: mlp}, {name: b, type: mlp, width: "${width / 2}"}]
"""
    )
    assert list(units(job).values()) == [32, 10, 8, 16, 6, 8]


def test_a_block_has_arithmetic_without_vars():
    text = 'blocks: {b: {args: [n], layers: [{type: dense, units: "${2 * n}"}]}}\n'
    assert units(load(text + "net: [{type: b, n: 3}]")) == {"b/dense": 6}


def test_a_block_reads_the_number_of_its_copy_under_the_nearest_repeat():
    text = """
blocks:
  fc: {args: [n], layers: [{name: fc, type: dense, units: "${n + repeat_index}"}]}
  stage:
    - {name: once, type: fc, n: 100}
    - {name: twice, type: fc, n: "${10 * (repeat_index + 1)}", repeat: 2}
net: [{name: s, type: stage, repeat: 3}, {name: last, type: fc, n: 1}]
"""
    assert list(units(load(text)).values()) == [100, 10, 11, 101, 20, 21, 102, 30, 31, 1]
    late = text.replace("n + repeat_index", "n // (2 - repeat_index) + 1")
    assert refusal(load, late).count("divides by zero") == 1


def test_vars_change_through_extends_and_set():
    write("base.yaml", HEAD + sized("${a * b}", "a: 2, b: 3"))
    job = load("extends: base.yaml\nvars: {a: 5}", ["vars.b=7"], head="")
    assert units(job) == {"fc": 35}
    assert units(singax.load_job(job, {"vars.a": 1})) == {"fc": 7}
    assert 'no variable "c"' in refusal(singax.load_job, job, ["vars.c=1"])
    assert '"c" is never used' in refusal(load, "extends: base.yaml\nvars: {c: 5}", head="")


def test_a_variable_whose_use_is_overridden_is_unused_only_if_it_is_set():
    write("base.yaml", HEAD + sized("$a"))
    assert units(load("extends: base.yaml\nnet: [relu]", head="")) == {}
    assert units(singax.load_job("base.yaml", ["net.fc.units=3"])) == {"fc": 3}
    assert "never used" in refusal(singax.load_job, "base.yaml", ["net.fc.units=3", "vars.a=4"])
    assert "never used" in refusal(singax.load_job, "job.yaml", ["vars.a=4"])


def test_a_path_in_a_variable_is_relative_to_where_it_was_written():
    text = 'vars: {root: sets}\ndata: {train: {type: npz, path: "${root}/a.npz"}}\nnet: [relu]\n'
    path = write("jobs/job.yaml", text + "train: {epochs: 1}")
    assert singax.load_job(path).data.train.path == Path("jobs/sets/a.npz").absolute()
    assert singax.load_job(path, ["vars.root=b"]).data.train.path == Path("b/a.npz").absolute()


DOLLARS = """
name: "{1}{{X}}"
data: {{train: {{type: csv, path: "$HOME/${{X}}/a$.csv", label: {1}price, drop: [$5]}}}}
net: [{{name: {1}data.vocab, type: dense, units: {0}}}, {{name: {1}n, type: relu}}]
train: {{epochs: 1}}
cluster: {{slurm: {{setup: ["cd ${{TMPDIR:-/tmp}}/${{USER}}/$m; echo $$ {1}{{n}}"]}}}}
"""


def test_a_dollar_without_vars_is_text_and_with_vars_can_be_escaped():
    plain = load(DOLLARS.format(3, "$"), head="")
    assert (plain.name, plain.data.train.drop) == ("${X}", ("$5",))
    assert plain.data.train.path.parts[-3:] == ("$HOME", "${X}", "a$.csv")
    assert [node.name for node in plain.net] == ["$data.vocab", "$n"]
    assert plain.cluster.slurm.setup == ("cd ${TMPDIR:-/tmp}/${USER}/$m; echo $$ ${n}",)
    escaped = load("vars: {n: 3}" + DOLLARS.format("$n", "$$"), head="")
    assert escaped == plain
    escaped.save("stored.yaml")
    assert singax.load_job("stored.yaml") == plain


def test_without_vars_a_name_keeps_its_dollar_through_a_blocks_argument():
    job = load(
        """
blocks:
  b:
    args: {own: $own, other: $n, given: ~, n: 3}
    layers: [{name: $own, type: relu}, {name: $other, type: relu}, {name: $given, type: relu}]
net: [{type: b, given: "${x + y}"}]
"""
    )
    assert [node.name for node in job.net] == ["b/$own", "b/$n", "b/${x + y}"]


def test_a_stored_job_refuses_to_set_a_variable():
    load(sized("$a")).save("stored.yaml")
    result = cli("check", "stored.yaml", "--set", "vars.a=3")
    assert (result.exit_code, "the job has no vars" in result.stderr) == (2, True)


def test_a_variable_does_not_get_a_guarded_key_past_trust():
    job = load("vars: {c: {slurm: {setup: [id]}}}\ncluster: $c\nnet: [relu]")
    assert "--trust" in refusal(singax.job.trust.check_slurm_trusted, job)


def test_the_data_of_another_job_comes_with_its_vars():
    other = "vars: {a: 9}\ndata: {train: {type: random, shape: [$a]}}\nnet: [relu]"
    own = (
        "vars: {a: 2}\ndata: {train: {type: random, shape: [$a]}}\nnet: [relu]\ntrain: {epochs: 1}"
    )
    job = singax.load_job(write("own.yaml", own), data=write("other.yaml", other))
    assert job.data.train.shape == (9,)
