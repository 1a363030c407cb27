import numpy as np
import pytest
from small_jobs import assert_close, cli, last_weights, records, smooth_job, train, write, write_job

import singax

LINEAR = """\
data: {train: {type: npz, path: rows.npz}}
net:
  - {name: first, type: %s}
  - {name: fc, type: dense, units: 2, bias: false}
  - {name: last, type: %s}
  - {name: loss, type: mse_loss}
updater: {type: sgd, lr: 0.01}
train: {steps: 8, batch_size: 2, shuffle: false, checkpoint_every: 2}
"""


def job(x, y=None, first="abs", last="relu"):
    x = np.asarray(x, np.float32).reshape(-1, 1) * np.ones(2, np.float32)
    np.savez("rows.npz", x=x, y=x if y is None else np.asarray(y, np.float32)[:, None] + 0 * x)
    return write("job.yaml", LINEAR % (first, last))


def failure(*arguments, **options):
    with pytest.raises(singax.RunError) as caught:
        train(*arguments, **options)
    return str(caught.value)


def test_debug_logs_the_mean_absolute_values_by_their_definition():
    run = train(job([1, -2], last="tanh"), overrides={"train.debug": True})
    y = np.array([[1.0, 1], [-2, -2]])
    x, weight = abs(y), np.asarray(run.params["fc.weight"])
    out = np.tanh(x @ weight)
    d_out = 2 * (out - y) / y.size
    d_fc = d_out * (1 - out**2)
    expected = {
        "first/activation": x,
        "first/gradient": d_fc @ weight.T,
        "fc/activation": x @ weight,
        "fc/gradient": d_fc,
        "fc.weight/value": weight,
        "fc.weight/gradient": x.T @ d_fc,
        "last/activation": out,
        "last/gradient": d_out,
    }
    (record,) = records("run", "debug")
    assert list(record["metrics"]) == list(expected)
    assert_close(record["metrics"], {k: abs(v).mean() for k, v in expected.items()})


def test_debug_shows_a_table_and_changes_nothing():
    result = cli("train", write_job(), "--out", "debugged", "--set", "train.debug=true")
    assert result.stdout.count("mean absolute values") == 4 and "\n  fc1.weight " in result.stdout
    assert_close(last_weights("debugged"), last_weights(train("job.yaml").path), 1e-6)


@pytest.mark.slow
def test_debug_gives_the_same_on_stages_and_a_mesh():
    short = {"train.debug": True, "train.steps": 1}
    train(smooth_job(mesh={"stage": 2, "data": 2}), "spread", short)
    train(smooth_job(), "alone", short)
    assert_close(*(records(name, "debug")[0]["metrics"] for name in ("spread", "alone")), 1e-4)


@pytest.mark.parametrize(
    "overrides", [{}, {"train.accumulate": 2}, {"train.steps_per_dispatch": 4}]
)
def test_the_replay_names_the_first_layer_and_the_rows(overrides):
    message = failure(job([1, 2, 3, 4, 5, 6, 9, -1], first="log"), overrides=overrides)
    assert "not finite at step 4\n" in message and "checkpoint of step 2 is kept" in message
    assert 'job.yaml:3: layer "first" (log) is the first whose output is not finite' in message
    assert "x runs from -1 to" in message and "rows: rows.npz: row 7\n" in message


def test_a_loss_that_overflows_is_named_with_its_row():
    message = failure(job([1, 2, 3, 4], y=[0, 0, 1e30, 0]))
    assert (
        'layer "loss" (mse_loss) is the first' in message
        and "1 of 2 rows: rows.npz: row 2" in message
    )


def test_a_gradient_that_is_not_finite_is_caught_under_debug():
    path, settings = job([1, 2, 0, 4], last="power, power: 0.5"), {"train.checkpoint_every": 9}
    settings["net.fc.params.weight.init"] = {"type": "constant", "value": 1}
    message = failure(path, overrides=settings)
    assert "at step 3" in message and "its fc.weight was not finite when the step began" in message
    message = failure(path, "again", settings | {"train.debug": True})
    assert "at step 2" in message and '"last" (power) is the first to give a gradient' in message


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_check_warns_of_squashing_twice(kind):
    path = job([0, 1], last=kind)
    result = cli("check", write(path, path.read_text().replace("mse_loss", f"{kind}_loss")))
    assert result.exit_code == 0
    assert f'job.yaml:6: layer "loss" ({kind}_loss): it applies a {kind} itself' in result.stderr


def test_check_warns_of_a_step_that_will_not_fit():
    huge = """\
    data: {train: {type: random, shape: [512, 512, 1], classes: 4, rows: 64}}
    net:
      - {type: conv, filters: 2048, kernel: 1, repeat: 200}
      - global_avg_pool
      - softmax_loss
    train: {steps: 1, batch_size: 64}
    """
    result = cli("check", write("job.yaml", huge))
    assert result.exit_code == 0 and "job.yaml:6: a step needs about 25.0 TiB" in result.stderr
    assert "warning" not in cli("check", write_job()).stderr
