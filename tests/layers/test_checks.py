"""A wrong shape or option is refused, with its cause and a way out."""

import jax
import pytest
from layers.calling import parse

from singax.base.errors import InputError
from singax.graph.shapes import trace_layer

VECTOR, ROWS, SEQUENCE, IMAGE = (3,), (3, 4), (3, 9, 4), (3, 7, 6, 4)


@pytest.mark.parametrize(
    ("layer", "shapes", "cause"),
    [
        ("dense, units: 2", [VECTOR], "no feature axis"),
        ("conv, filters: 2, kernel: 3", [ROWS], "needs an input of"),
        ("conv, filters: 2, kernel: 3, dilation: 3", [IMAGE], "[7, 7] is larger than"),
        ("conv, filters: 2, kernel: [3, 3, 3]", [IMAGE], "kernel has 3 values"),
        ("conv, filters: 6, kernel: 3, groups: 3", [IMAGE], "3 groups must divide"),
        ("conv_transpose, filters: 2, kernel: 1, padding: 3", [IMAGE], "down to [1, 0]"),
        ("max_pool, kernel: 2, padding: 2", [IMAGE], "smaller than its kernel"),
        ("avg_pool, kernel: 8", [IMAGE], "is larger than"),
        ("global_avg_pool", [ROWS], "needs an input of"),
        ("spp, levels: 4", [IMAGE], "leave some of 8 bins empty"),
        ("group_norm, groups: 3", [IMAGE], "do not divide its 4 channels"),
        ("mvn", [ROWS], "all zeros"),
        ("lrn, size: 4", [IMAGE], "has no centre"),
        ("lrn, region: within_channel", [ROWS], "needs an input of"),
        ("scale", [IMAGE, (3, 6)], "should be [3, 4]"),
        ("bias, axis: [3, -1]", [IMAGE], "an axis twice"),
        ("softmax, axis: 0", [ROWS], "axis 0 is not one of"),
        ("add", [IMAGE, SEQUENCE], "differ in shape"),
        ("eltwise, coefficients: [1]", [ROWS, ROWS], "1 coefficients for 2 inputs"),
        ("eltwise, operation: max, coefficients: [1, 2]", [ROWS, ROWS], "for a sum, not a max"),
        ("concat", [SEQUENCE, (3, 8, 4)], "more than axis -1"),
        ("reshape, shape: [5, -1]", [SEQUENCE], "36 values does not fit"),
        ("reshape, shape: [-1, -1]", [SEQUENCE], "leaves a size open"),
        ("reshape, shape: [4, 0]", [ROWS], "leaves a size open"),
        ("permute, order: [1, 0, 2]", [SEQUENCE], "with the batch first"),
        ("slice, stop: 5", [ROWS], "0:5 is not a part"),
        ("slice, start: 2, stop: 2", [ROWS], "2:2 is not a part"),
        ("split, parts: 3", [ROWS], "3 equal parts"),
        ("split, points: [2, 4]", [ROWS], "must rise"),
        ("tile, repeats: 2, axis: 2", [ROWS], "axis 2 is not one of"),
        ("crop", [IMAGE], "either size"),
        ("crop, size: 2", [IMAGE, IMAGE], "either size"),
        ("crop, size: 7", [IMAGE], "[7, 7] does not fit"),
        ("crop, size: 4, offset: 3", [IMAGE], "at [3, 3] does not fit"),
        ("pad, padding: [1]", [IMAGE], "padding has 1 values"),
        ("upsample, scale: [2, 2]", [SEQUENCE], "scale has 2 values"),
        ("reduction, axis: 0", [ROWS], "axis 0 is not one of"),
        ("argmax, top_k: 5", [ROWS], "has 4 values"),
        ("position_embed, max_length: 8", [SEQUENCE], "9 positions"),
        ("mask", [SEQUENCE, ROWS], "should be lengths, [3], or zeros and ones, [3, 9]"),
        ("last", [VECTOR], "no time axis"),
        ("lstm, units: 2", [ROWS], "[batch, time, features]"),
        ("attention, heads: 3", [SEQUENCE], "3 heads do not divide"),
        ("attention, heads: 4, kv_heads: 3", [SEQUENCE], "3 kv_heads do not divide its 4 heads"),
        ("attention, rotary: true, head_units: 3", [SEQUENCE], "its heads have 3"),
        ("attention, rotary: true", [SEQUENCE, SEQUENCE], "rotary positions and two inputs"),
        ("attention, rotary_scaling: {factor: 2}", [SEQUENCE], "without rotary"),
        ("attention, causal: true", [SEQUENCE, (3, 5, 4)], "differ in length"),
        ("softmax_loss", [(3, 1), VECTOR], "two or more classes"),
        ("softmax_loss", [IMAGE, VECTOR], "should be [3, 7, 6]"),
        ("softmax_loss, class_weights: [1, 2]", [ROWS, VECTOR], "2 weights for 4 classes"),
        ("infogain_loss, matrix: [[1, 0], [0]]", [(3, 2), VECTOR], "not 2 by 2"),
        ("mse_loss", [ROWS, VECTOR], "differ in shape"),
        ("sigmoid_loss", [(3, 2), VECTOR], "differ in shape"),
        ("contrastive_loss", [ROWS, VECTOR, ROWS], "embeddings differ"),
        ("contrastive_loss", [ROWS, ROWS, ROWS], "one label for each pair"),
        ("accuracy", [VECTOR, ROWS], "labels should be [3]"),
        ("accuracy, top_k: 5", [ROWS, VECTOR], "there are 4 classes"),
        ("accuracy, threshold: 0.5", [ROWS, VECTOR], "for a single score"),
        ("f1, positive: 2", [(3, 1), VECTOR], "there are 2 classes"),
        ("f1, positive: 2", [ROWS, VECTOR], "no effect on a macro average"),
        ("r2", [ROWS, VECTOR], "differ in shape"),
    ],
)
def test_unsuitable_inputs_are_refused_with_a_hint(layer, shapes, cause):
    inputs = tuple(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
    with pytest.raises(InputError) as caught:
        trace_layer(parse(layer), inputs, "train", False)
    (problem,) = caught.value.problems
    assert cause in problem.message
    assert problem.hint


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ("clamp", "min, max or both"),
        ("clamp, min: 2, max: 1", "min is above max"),
        ("log, base: 1", "base 1"),
        ("split", "either parts or points"),
        ("split, parts: 2, points: [1]", "either parts or points"),
        ("pad, padding: 1, mode: edge, value: 1", "goes with mode: constant"),
        ("dropout, rate: 1", "less than 1"),
    ],
)
def test_options_that_contradict_each_other_are_refused(layer, cause):
    with pytest.raises(ValueError, match=cause):
        parse(layer)
