import jax
import numpy as np
import pytest
from layers.calling import compiled, run


def size_after(layer, size):
    image = jax.ShapeDtypeStruct((1, size, size, 1), "float32")
    return jax.eval_shape(lambda x: run(layer, x), image).shape[1]


@pytest.mark.parametrize(
    ("padding", "table"),
    [
        (0, [[1, 1], [1, 1]]),
        (1, [[4 / 9, 2 / 3, 1 / 3], [2 / 3, 1, 1 / 2], [1 / 3, 1 / 2, 1 / 4]]),
    ],
)
def test_an_average_counts_the_padding_and_not_the_overhang(padding, table):
    layer = f"avg_pool, kernel: 3, stride: 2, ceil: true, padding: {padding}"
    y = compiled(layer, np.ones((1, 4, 4, 1), "f"))
    np.testing.assert_allclose(y[0, ..., 0], table, rtol=1e-6)


@pytest.mark.parametrize(("ceil", "sizes"), [(True, [16, 8, 4]), (False, [15, 7, 3])])
def test_caffe_rounds_sizes_up_and_singa_down(ceil, sizes):
    layer = f"max_pool, kernel: 3, stride: 2, ceil: {ceil}"
    assert [size_after(layer, size) for size in [32, *sizes[:-1]]] == sizes


def test_a_window_that_starts_in_the_padding_is_dropped():
    assert size_after("max_pool, kernel: 3, stride: 3, padding: 1, ceil: true", 2) == 1


def test_the_first_of_equal_values_gets_the_gradient():
    gradient = jax.jit(jax.grad(lambda x: run("max_pool, kernel: 2", x).sum()))
    assert gradient(np.ones((1, 2, 2, 1), "f")).ravel().tolist() == [1, 0, 0, 0]


def test_a_pyramid_has_as_many_features_at_any_size():
    assert {size_after("spp, levels: 3", size) for size in (4, 6, 7, 13, 32)} == {1 + 4 + 16}


def test_an_average_can_leave_the_padding_out():
    text = "avg_pool, kernel: 3, stride: 2, padding: 1, count_padding: false"
    np.testing.assert_allclose(compiled(text, np.ones((1, 4, 4, 1), np.float32)), 1, 1e-6)
