import jax
import pytest

from singax import autograd, device
from singax.eager.devices import device_of


@pytest.fixture(autouse=True)
def _fresh_switches():
    device.get_default_device().SetRandSeed(0)
    yield
    autograd.training = False


@pytest.fixture
def training():
    autograd.training = True


@pytest.fixture
def other_device():
    """A second CPU device stands in for a GPU."""
    return device_of(jax.devices("cpu")[1])
