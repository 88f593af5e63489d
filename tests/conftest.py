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


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
