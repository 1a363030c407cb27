import gc

import jax
import numpy as np
import optax
import pytest
from small_jobs import refusal

from singax import autograd, opt, optimizer, tensor
from singax.eager.tape import TapeEntry
from singax.tensor import Tensor

pytestmark = pytest.mark.usefixtures("training")


def parameter(*values):
    return Tensor(data=np.float32(values), stores_grad=True)


def slopes(loss, *params, **options):
    found = autograd.gradients(loss, **options)
    return [tensor.to_numpy(found[param]).tolist() for param in params]


def test_changes_in_place_after_recording_leave_the_gradient_alone():
    w, x = parameter(2), tensor.from_numpy(np.float32([3]))
    hidden = w * x
    loss = hidden * hidden * w
    x.set_value(100)
    hidden += 5
    w.copy_from_numpy(np.float32([-1]))
    w *= 7
    assert slopes(loss, w) == [[108]]


def test_each_parameter_comes_once_and_whole_while_the_loop_updates():
    a, b, sgd, seen = parameter(2), parameter(3), opt.SGD(1), []
    for p, g in autograd.backward(a * b * a + b):
        seen.append((p is a, float(g)))
        sgd.update(p, g)
    assert sorted(seen) == [(False, 5), (True, 12)] and (float(a), float(b)) == (-10, -2)


def test_a_gradient_stops_at_detach_and_at_requires_grad():
    a, b = parameter(2), parameter(3)
    b.requires_grad = False
    assert {p: float(g) for p, g in autograd.backward(a * a.detach() * b, 2)} == {a: 12}


def test_a_result_can_store_its_gradient_too():
    w = parameter(2)
    hidden = w * 3
    hidden.stores_grad = True
    assert slopes(hidden * hidden, hidden, w) == [[12], [36]]


def test_a_gradient_crosses_devices_and_types(other_device):
    w = parameter(2)
    there = (w * w).as_type(tensor.float16).to_device(other_device)
    (gradient,) = autograd.gradients((there * 3).as_type("float").to_host() + w).values()
    assert float(gradient) == 13 and gradient.data.device == w.data.device


def test_going_back_twice_needs_keep():
    w = parameter(2)
    loss = w * w
    assert slopes(loss, w, keep=True) == slopes(loss, w) == [[4]]
    assert "keep=True" in refusal(autograd.backward, loss)


def test_backward_says_what_it_lacks():
    assert "one number, not from [2]" in refusal(autograd.backward, parameter(1, 2) * 2)
    autograd.training = False
    assert "autograd.training = True" in refusal(autograd.backward, parameter(1) * 2)


def test_a_long_chain_needs_no_recursion():
    w = y = parameter(1)
    for _ in range(3000):
        y = y + w
    assert slopes(y, w) == [[3001]]


@pytest.mark.parametrize("use", ["all", "first", "none", "by hand"])
def test_nothing_piles_up_from_step_to_step(use):
    linear, sgd, x = autograd.Linear(4, 3), opt.SGD(0.1, 0.9), Tensor((3, 4))

    def left_after(steps):
        for _ in range(steps):
            loss = tensor.sum(autograd.relu(linear(x)))
            for p, g in () if use == "none" else autograd.backward(loss):
                if use == "by hand":
                    p -= 0.1 * g
                else:
                    sgd.update(p, g)
                if use == "first":
                    break
        return len(jax.live_arrays()), sum(type(each) is TapeEntry for each in gc.get_objects())

    gc.freeze()  # the objects of other tests need not be looked through
    gc.disable()  # what only the collector of cycles frees would pile up between its runs
    try:
        assert left_after(3) == left_after(30)
    finally:
        gc.enable()
        gc.unfreeze()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            lambda: optimizer.SGD(0.1, 0.9, 0.01),
            optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.1, 0.9)),
        ),
        (lambda: opt.SGD(0.1, 0.5, nesterov=True), optax.sgd(0.1, 0.5, nesterov=True)),
        (lambda: opt.Adam(0.1, beta_1=0.8), optax.adam(0.1, 0.8)),
        (lambda: opt.RMSProp(0.1, rho=0.8), optax.rmsprop(0.1, 0.8)),
        (lambda: opt.AdaGrad(0.1), optax.adagrad(0.1, 0, 1e-8)),
        (
            lambda: opt.Optimizer({"type": "sgd", "lr": 0.1, "schedule": "cosine"}, steps=4),
            optax.sgd(optax.cosine_decay_schedule(0.1, 4)),
        ),
    ],
)
def test_optimizers_follow_optax(ours, theirs):
    w, array, ours = parameter(1, -2), np.float32([1, -2]), ours()
    state, update = theirs.init(array), jax.jit(theirs.update)
    for _ in range(4):
        ours(tensor.sum(w * w))
        updates, state = update(2 * array, state, array)
        array = array + np.asarray(updates)
    np.testing.assert_allclose(w, array, rtol=1e-5)


def test_the_rate_may_change_and_a_parameter_may_scale_it():
    dense = autograd.layer("dense", units=1, params={"bias": {"lr_mult": 2}})
    dense.setup((1,))
    sgd, one = opt.SGD(1), Tensor(1).set_value(1)
    sgd.update(dense.bias, one)
    sgd.apply_with_lr(0, 0.25, one, dense.bias, "bias")
    assert float(dense.bias) == -2.5 and sgd.updater.lr == 0.25


def test_an_optimizer_refuses_what_it_cannot_do():
    assert "momentum" in refusal(opt.SGD, 0.1, -1)
    assert "clip_norm" in refusal(opt.Optimizer, {"type": "sgd", "clip_norm": 1})
    assert "pass steps" in refusal(opt.Optimizer, {"type": "sgd", "schedule": "cosine"})
    warming = {"type": "constant", "warmup": "5%"}
    assert "pass steps" in refusal(opt.Optimizer, {"type": "sgd", "schedule": warming})
    message = refusal(opt.SGD().update, parameter(1, 2), Tensor(3))
    assert "[2]" in message and "[3]" in message


def test_dampening_spares_the_first_gradient():
    w, sgd = parameter(1), opt.SGD(0.1, 0.5, 0.2, dampening=0.25)
    expected, velocity = 1.0, 0.0
    for share in (1, 0.75, 0.75):
        sgd.update(w, Tensor(1).set_value(2))
        velocity = 0.5 * velocity + share * (2 + 0.2 * expected)
        expected -= 0.1 * velocity
        assert float(w) == pytest.approx(expected)
    assert "no dampening" in refusal(getattr, sgd, "updater")
    assert "needs momentum" in refusal(lambda: opt.SGD(0.1, dampening=0.5))


def test_only_a_valid_rate_can_be_set_on_an_optimizer():
    sgd = opt.SGD(0.1, 0.9)
    assert "-1" in refusal(setattr, sgd, "lr", -1)
    with pytest.raises(AttributeError, match="momentum"):
        sgd.momentum = 0.5
