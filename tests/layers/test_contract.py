"""What every registered layer must do. A new layer needs an example and a definition."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers.calling import call, specs, variables
from layers.definitions import DEFINITIONS
from layers.examples import BATCH, EXAMPLES, FIRST_EXAMPLES, TIME
from small_jobs import slow

from singax.base.errors import InputError
from singax.graph.shapes import trace_layer
from singax.job import read_job
from singax.layers import LAYERS, Loss, Metric

LENGTHS = np.array([4, TIME, 3])
MASK = np.arange(TIME) < LENGTHS[:, None]


def over(examples):
    """Run a test on these examples; in the default tier, on the first of each layer type."""
    first = {example.type: example for example in reversed(examples)}
    cases = [e if first[e.type] is e else slow(e) for e in examples]
    return pytest.mark.parametrize("case", cases, ids=repr, indirect=True)


every_example = over(EXAMPLES)
outside_training = over([e for e in EXAMPLES if not e.training])


class Case:
    """An example with its arrays, and one compiled program that most of the tests share."""

    def __init__(self, example):
        rng = np.random.default_rng(0)
        self.example, self.layer = example, example.layer
        self.phase = "train" if example.training else "test"
        self.inputs = tuple(field.draw(rng) for field in example.inputs)
        self.params, state = variables(self.layer, self.inputs, np.float64)
        carried = {k for k, s in self.layer.state(*specs(self.inputs)).items() if s.carry}
        self.state = {
            k: v if k in carried else rng.uniform(1, 2, v.shape) for k, v in state.items()
        }
        self._compiled = jax.jit(jax.value_and_grad(self._probe, (0, 1), True, allow_int=True))

    def _probe(self, params, inputs, weights, masks):
        """A number that depends on every real output value in a way of its own."""
        outputs, kept, _ = call(self.layer, params, self.state, inputs, self.phase, masks, weights)
        if isinstance(self.layer, Metric):
            return outputs[0]["total"] if isinstance(self.layer, Loss) else 0.0, (outputs, kept)
        total = 0.0
        for y, mask in zip(outputs, kept, strict=True):
            terms = y * np.random.default_rng(2).normal(size=y.shape)
            total += (terms if mask is None else jnp.where(mask.T, terms.T, 0)).sum()
        return total, (outputs, kept)

    def run(self, params=None, inputs=None, weights=None, masks=()):
        """``(probe, (outputs, masks)), (gradients of params, of inputs)``."""
        weights = np.ones(len(self.inputs[0])) if weights is None else weights
        result = self._compiled(params or self.params, inputs or self.inputs, weights, masks)
        return jax.device_get(result)

    def outputs(self, **changes):
        return self.run(**changes)[0][1][0]

    def results(self, outputs):
        """Arrays as they are, and the value of a metric's sums."""
        return (self.layer.value(outputs[0]),) if isinstance(self.layer, Metric) else outputs

    def defined(self, inputs):
        result = DEFINITIONS[self.example.type](self.layer, self.params | self.state, *inputs)
        return result if isinstance(result, tuple) else (result,)

    def assert_close(self, actual, expected):
        tolerance = self.example.tolerance
        for got, wanted in zip(actual, expected, strict=True):
            assert np.shape(got) == np.shape(wanted)
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


_case_of = functools.cache(Case)


@pytest.fixture
def case(request):
    with jax.enable_x64(True):
        yield _case_of(request.param)


def test_every_layer_has_an_example_and_a_definition():
    own = {name for name, layer in LAYERS.items() if layer.__module__.startswith("singax.")}
    assert {example.type for example in EXAMPLES} == own
    assert set(DEFINITIONS) == own


@every_example
def test_outputs_have_the_inferred_shapes(case):
    with jax.enable_x64(False):
        fields = specs(jax.eval_shape(lambda *xs: xs, *case.inputs))
        signature = trace_layer(case.layer, fields, case.phase, False)
    fewest, most = case.layer.arity
    assert fewest <= len(case.inputs) <= (most or math.inf)
    assert jax.tree.map(np.shape, case.outputs()) == jax.tree.map(
        lambda y: y.shape, signature.outputs
    )


@outside_training
def test_values_match_the_definition(case):
    case.assert_close(case.results(case.outputs()), case.defined(case.inputs))


@over([e for e in EXAMPLES if isinstance(e.layer, Loss) or not isinstance(e.layer, Metric)])
def test_gradients_match_finite_differences(case):
    rng, step = np.random.default_rng(3), math.sqrt(case.example.tolerance)
    arrays, tree = jax.tree.flatten((case.params, case.inputs))

    def probe(index, shift):
        moved = [x + shift if i == index else x for i, x in enumerate(arrays)]
        return case.run(*tree.unflatten(moved))[0][0]

    for index, gradient in enumerate(jax.tree.leaves(case.run()[1])):
        if case.example.type == "stop_gradient":
            assert not gradient.any()
        elif gradient.dtype != jax.dtypes.float0:
            direction = rng.uniform(-1, 1, gradient.shape)
            slope = (probe(index, step * direction) - probe(index, -step * direction)) / (2 * step)
            assert slope == pytest.approx((gradient * direction).sum(), rel=2 * step, abs=2 * step)


@pytest.mark.slow
@over(FIRST_EXAMPLES.values())
def test_eager_equals_jit(case):
    params, state, inputs = jax.device_put((case.params, case.state, case.inputs))
    outputs, _, _ = call(case.layer, params, state, inputs, case.phase)
    case.assert_close(case.results(outputs), case.results(case.outputs()))


@pytest.mark.slow
@every_example
def test_bfloat16_stays_bfloat16_and_comes_close(case):
    def cast(arrays, dtype):
        return jax.tree.map(lambda x: x if x.dtype.kind == "i" else x.astype(dtype), arrays)

    masks = (MASK,) if case.example.is_sequence and case.example.padded == "alone" else ()
    narrow, state = cast((case.params, case.inputs), jnp.bfloat16), cast(case.state, np.float32)
    params, inputs = cast(narrow, np.float64)
    expected = case.results(case.outputs(params=params, inputs=inputs, masks=masks))
    with jax.enable_x64(False):
        function = jax.jit(lambda p, xs: call(case.layer, p, state, xs, case.phase, masks)[0])
        outputs = jax.device_get(function(*narrow))
    if not isinstance(case.layer, Metric) and case.example.type != "one_hot":
        assert {y.dtype.name for y in outputs} <= {"bfloat16", "int32"}
    for got, wanted in zip(case.results(outputs), expected, strict=True):
        np.testing.assert_allclose(np.float64(got), wanted, atol=0.03 * np.abs(wanted).max())


@outside_training
def test_a_padding_row_changes_nothing_else(case):
    inputs = tuple(x.copy() for x in case.inputs)
    for x in inputs:
        x[0] = np.nan if x.dtype.kind == "f" else 1
    outputs = case.outputs(inputs=inputs, weights=np.minimum(np.arange(len(inputs[0])), 1.0))
    real = case.results(outputs) if isinstance(case.layer, Metric) else [y[1:] for y in outputs]
    case.assert_close(real, case.defined([x[1:] for x in inputs]))


@over([e for e in EXAMPLES if isinstance(e.layer, Metric)])
def test_merged_parts_give_the_value_of_the_whole(case):
    rows = len(case.inputs[0])
    nothing, *singles = [case.outputs(weights=w)[0] for w in np.eye(rows + 1, rows, -1)]
    merged = case.layer.merge([case.layer.merge([nothing, *singles[:2]]), *singles[2:]])
    case.assert_close([case.layer.value(merged)], case.defined(case.inputs))
    if case.layer.additive:
        added = jax.tree.map(lambda *parts: sum(parts), *singles)
        case.assert_close([case.layer.value(added)], case.defined(case.inputs))


def sequences(padded, measures=False):
    chosen = [e for e in EXAMPLES if e.is_sequence and e.padded == padded]
    return over([e for e in chosen if isinstance(e.layer, Metric) == measures])


def alone(case, row):
    timed = [x.shape[:2] == (BATCH, TIME) for x in case.inputs]
    cut = [x[:, : LENGTHS[row]] if t else x for x, t in zip(case.inputs, timed, strict=True)]
    return [x[row : row + 1] for x in cut]


def run_padded(case):
    """The outputs and their masks, with junk in the padding, which must get no gradient."""
    x = case.inputs[0].copy()
    x[~MASK] = -50 * x[~MASK] if x.dtype.kind == "f" else 1
    (_, result), gradients = case.run(inputs=(x, *case.inputs[1:]), masks=(MASK,))
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(gradients) if g.dtype.kind == "f")
    assert x.dtype.kind != "f" or not gradients[1][0][~MASK].any()
    return result


@sequences("alone")
def test_a_padded_sequence_gives_what_it_gives_alone(case):
    outputs, masks = run_padded(case)
    for row in range(BATCH):
        real = [
            y[row] if m is None else y[row][m[row]] for y, m in zip(outputs, masks, strict=True)
        ]
        case.assert_close(real, [y[0] for y in case.defined(alone(case, row))])


@sequences("alone", measures=True)
def test_losses_and_metrics_leave_masked_positions_out(case):
    (value,) = case.results(run_padded(case)[0])
    (expected,) = case.defined([x[MASK][None] for x in case.inputs])
    rows = BATCH if case.example.type == "euclidean_loss" else 1
    case.assert_close([value * rows], [expected])


@sequences("refused")
def test_a_mask_that_has_no_meaning_is_refused(case):
    with pytest.raises(InputError, match=r"its input is a padded sequence, and .*\n  hint: "):
        case.run(masks=(MASK,))


@pytest.mark.parametrize("suffix", [".yaml", ".json"])
def test_every_example_survives_a_job_file(tmp_path, suffix):
    net = [
        example.options | {"name": f"layer{i}", "from": ["x"] * len(example.inputs)}
        for i, example in enumerate(EXAMPLES)
    ]
    path = tmp_path / f"job{suffix}"
    read_job({"data": {"train": "digits"}, "net": net, "train": {"steps": 1}}).save(path)
    assert [node.layer for node in read_job(path).net] == [example.layer for example in EXAMPLES]
