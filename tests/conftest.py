import signal

import pytest
import torch
from reference import linear

import nddekit as nk


@pytest.fixture(params=["equation", "dde"])
def kind(request):
    return request.param


@pytest.fixture(params=["adjoint", "backprop"])
def gradient(request):
    return request.param


@pytest.fixture
def basic(kind):
    """Makes x' = -a x(t - tau) as each kind of model."""

    def make(a=1.0, tau=1.0):
        if kind == "equation":
            return linear(a=a, tau=tau)
        return nk.DDE(lambda t, x, y: -a * y, tau)

    return make


@pytest.fixture
def interruptible():
    """A shell starts a background job with interrupts ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
