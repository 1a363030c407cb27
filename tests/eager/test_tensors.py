import copy

import jax
import numpy as np
import pytest
from small_jobs import refusal

from singax import device, tensor
from singax.tensor import Tensor

TYPES = [tensor.float16, tensor.bfloat16, tensor.float32, tensor.int32, tensor.int8]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_each_type_keeps_its_size_and_stays_itself_in_arithmetic(dtype):
    t = Tensor((2, 3), device.get_default_device(), dtype)
    assert (t.ndim(), t.size(), t.memsize()) == (2, 6, 6 * tensor.sizeof(dtype))
    assert not tensor.to_numpy(t).any()
    t.copy_from_numpy(np.arange(6.0))
    t *= 2
    result = tensor.to_numpy(t + t)
    assert result.dtype == dtype and result.tolist() == [[0, 4, 8], [12, 16, 20]]
    assert tensor.to_numpy(t.as_type("float")).dtype == np.float32


def test_numpys_wider_types_are_narrowed_only_without_loss():
    assert tensor.from_numpy(np.ones(2)).dtype == tensor.float32
    assert tensor.from_numpy(np.uint8([255])).dtype == tensor.int32
    assert "does not fit in int32" in refusal(tensor.from_numpy, np.array([2**40]))
    assert "0.5 does not fit in int8" in refusal(Tensor(2, dtype="int8").set_value, 0.5)
    assert "cannot hold float64" in refusal(Tensor, (2,), dtype=np.float64)
    assert "real numbers" in refusal(tensor.from_numpy, np.array(["a"]))


def test_no_memory_is_shared_with_numpy_or_a_copy():
    array = np.zeros((64, 64), np.float32)
    t = tensor.from_numpy(array)
    twins = t.clone(), copy.deepcopy(t), tensor.from_dlpack(array), t.detach()
    array += 1
    tensor.to_numpy(t)[:] = 2
    assert not tensor.to_numpy(t).any()
    t += 3
    assert not any(tensor.to_numpy(twin).any() for twin in twins)


def test_dlpack_goes_both_ways():
    t = tensor.from_dlpack(np.int32([[1, 2], [3, 4]]))
    assert t.device is device.get_default_device()
    assert np.from_dlpack(t.T()).tolist() == [[1, 3], [2, 4]]


def test_results_go_into_an_output_tensor():
    a, out = tensor.from_numpy(np.float32([1, 4])), Tensor()
    out.reset_like(a)
    assert tensor.add(a, 1, out) is out and tensor.to_numpy(out).tolist() == [2, 5]
    assert tensor.to_numpy(tensor.sqrt(a, out)).tolist() == [1, 2]
    out.set_value(np.nan)
    tensor.mult(tensor.outer(a, a), a, out, alpha=2)
    assert tensor.to_numpy(out).tolist() == [34, 136]


def test_copies_take_offsets_and_cross_devices(other_device):
    t = Tensor((2, 3), other_device).copy_from_numpy(np.float32([7, 8]), offset=2)
    tensor.copy_data_to_from(t, tensor.from_numpy(np.float32([1, 2, 3])), 2, 4, 1)
    here = Tensor(6).copy_data(t)
    assert tensor.to_numpy(here).tolist() == [0, 0, 7, 8, 2, 3]
    assert t.data.device == other_device._hardware != here.data.device
    assert t.to_host().device is here.device and t.data.device == here.data.device
    assert "3 values from offset 4" in refusal(tensor.copy_data_to_from, t, here, 3, 4)


def test_one_value_reads_as_a_number():
    t = tensor.from_numpy(np.float32([2.5]))
    assert (float(t), f"{t:.2f}", bool(t > 3)) == (2.5, "2.50", False)
    assert isinstance(np.ones(1) + t, Tensor) and t != None  # noqa: E711
    assert [float(x) for x in tensor.from_numpy(np.float32([1, 2]))] == [1, 2]
    assert "[2] is not one number" in refusal(bool, Tensor(2))


def test_fills_have_their_distributions_and_follow_the_devices_seed(other_device):
    t = Tensor(20_000)
    bits, flat, bell = map(
        np.array, (t.clone().bernoulli(0.3), t.clone().uniform(2, 4), t.gaussian(1, 2))
    )
    assert set(bits) == {0, 1} and bits.mean() == pytest.approx(0.3, abs=0.02)
    assert 2 <= flat.min() < 2.01 and 3.99 < flat.max() <= 4
    assert (bell.mean(), bell.std()) == pytest.approx((1, 2), abs=0.05)
    t.device.SetRandSeed(0)
    Tensor(5, other_device).uniform(0, 1)
    np.testing.assert_equal(np.array(t.bernoulli(0.3)), bits)
    assert (np.array(t.bernoulli(0.3)) != bits).any()


A, B = (2, 3), (4, 5)


@pytest.mark.parametrize(
    ("action", "sides"),
    [
        (lambda: Tensor(A) + Tensor(B), ["[2, 3]", "[4, 5]"]),
        (lambda: Tensor(A) @ Tensor(B), ["[2, 3]", "[4, 5]", "3 columns"]),
        (lambda: Tensor(3).__iadd__(Tensor(A)), ["[2, 3]", "[3]"]),
        (lambda: Tensor(A).reshape(B), ["[2, 3]", "[4, 5]"]),
        (lambda: Tensor(A).add_row(Tensor(2)), ["[2, 3]", "[2]"]),
        (lambda: Tensor(A).copy_data(Tensor(B)), ["[2, 3]", "[4, 5]"]),
        (lambda: Tensor(A).copy_from_numpy(np.ones(B)), ["[2, 3]", "[4, 5]"]),
        (lambda: Tensor(A, data=np.ones(B)), ["[2, 3]", "[4, 5]"]),
        (lambda: tensor.concatenate([Tensor(A), Tensor(B)]), ["[2, 3]", "[4, 5]"]),
        (lambda: tensor.axpy(1, Tensor(3), Tensor(A)), ["[2, 3]", "[3]"]),
        (lambda: tensor.mult(Tensor(A), Tensor(3), Tensor(B)), ["[2]", "[4, 5]"]),
        (lambda: Tensor(A) * Tensor(A, dtype="int"), ["float32", "int32"]),
        (lambda: Tensor(A) @ Tensor(3, dtype="float16"), ["float32", "float16"]),
        (lambda: Tensor(A, dtype="int").__imul__(0.5), ["float32", "int32"]),
        (lambda: Tensor(A).copy_data(Tensor(A, dtype="int8")), ["float32", "int8"]),
    ],
)
def test_a_mismatch_names_both_sides(action, sides):
    message = refusal(action)
    assert all(side in message for side in sides), message


def test_a_device_mismatch_names_both_devices(other_device):
    message = refusal(lambda: Tensor(A) + Tensor(3, other_device))
    assert "[2, 3] is on cpu:0" in message and "[3] is on cpu:1" in message
    assert "cpu:1" in refusal(tensor.exp, Tensor(A), Tensor(A, other_device))


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_an_absent_gpu_is_a_clear_error():
    assert device.get_num_gpus() == 0 and device.get_default_device().id() == -1
    assert "JAX finds no GPU" in refusal(device.create_cuda_gpu)
    assert "there is no GPU 3" in refusal(device.create_cuda_gpu_on, 3)


def test_norms_are_divided_by_the_size_as_in_singa():
    t = tensor.from_numpy(np.float32([[3, -4]]))
    assert (t.l1(), t.l2(), round(tensor.average(t) / 3, 2)) == (3.5, 2.5, -0.17)


def test_a_number_too_large_for_int8_does_not_wrap_around():
    t = Tensor(300, dtype=tensor.int8).set_value(100)
    assert (float((t + 300)[0]), int((t < 300)[200]), (t + 1).dtype) == (400, 1, tensor.int8)
    assert "int8 [300]" in refusal(t.__iadd__, 300)


def test_a_matrix_product_in_place_keeps_the_tensor():
    t = same = tensor.from_numpy(np.float32([[1, 2], [3, 4]]))
    t @= t
    assert t is same and tensor.to_numpy(t).tolist() == [[7, 10], [15, 22]]


def test_dlpack_narrows_types_as_numpy_does_and_only_without_loss():
    assert tensor.from_dlpack(np.uint8([255])).dtype == tensor.int32
    assert float(tensor.from_dlpack(np.float64([0.5]))) == 0.5
    assert "does not fit in int32" in refusal(tensor.from_dlpack, np.int64([2**40]))
    assert "list does not speak DLPack" in refusal(tensor.from_dlpack, [1])


def test_an_array_in_the_place_of_a_tensor_is_named():
    t, array = Tensor((2, 2)), np.ones(2)
    for call in (t.copy_data, t.add_row, lambda out: tensor.exp(t, out)):
        assert "it takes a tensor, not ndarray" in refusal(call, array)
