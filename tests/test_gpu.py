"""A GPU gives what the CPU gives. Skipped where there is none."""

import copy

import numpy as np
import pytest
import torch

import nddekit as nk
from nddekit.layers import MLP, ConvField, NeuralDDE, Windows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
STEPPING = pytest.mark.parametrize("stepping", [{}, {"method": "rk4", "dt": 0.1}], ids=str)
GRADIENT = pytest.mark.parametrize("gradient", ["adjoint", "backprop"])


def agree(work, module, x, tolerance):
    """Compare work(module, x) on the two devices, and its gradients in x and the parameters."""
    results = []
    for device in ("cpu", "cuda"):
        there, start = copy.deepcopy(module).to(device), x.detach().to(device).requires_grad_()
        value = work(there, start)
        assert value.device.type == device
        results.append(
            [value, *torch.autograd.grad(value.sin().sum(), [start, *there.parameters()])]
        )
    for on_cpu, on_gpu in zip(*results, strict=True):
        assert on_gpu.dtype == on_cpu.dtype
        assert (on_gpu.cpu() - on_cpu).norm() < tolerance * on_cpu.norm()


@STEPPING
@GRADIENT
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-6)])
def test_a_network_with_two_delays(stepping, gradient, dtype, tolerance):
    torch.manual_seed(0)
    model, t = nk.DDE(MLP(2, delays=2).to(dtype), [0.05, 0.73]), torch.linspace(0, 2, 9)

    def work(model, x):
        return nk.solve(model, x, t.to(x.device), gradient=gradient, **stepping).x

    agree(work, model, torch.randn(16, 2, dtype=dtype), tolerance)


@STEPPING
@GRADIENT
def test_an_equation(stepping, gradient):
    def work(model, x):
        t = torch.linspace(0, 5, 11, device=x.device)
        return nk.solve(model, x, t, gradient=gradient, **stepping).x

    agree(work, nk.systems.logistic(r=1.2, tau=1.23), torch.tensor([[0.5], [2.0]]).double(), 1e-9)


def test_images_with_a_history_from_an_ode():
    torch.manual_seed(0)
    field, lead_in = ConvField(3, 1, 8), ConvField(3, 0, 8)
    layer = NeuralDDE(
        field, 0.6, learn_delays=True, augment=2, history_field=lead_in, method="heun", dt=0.25
    )
    agree(lambda layer, x: layer(x), layer.double(), torch.randn(4, 1, 8, 8).double(), 1e-9)


def test_training_on_windows():
    torch.manual_seed(0)
    t = np.linspace(0, 30, 301)
    windows = Windows(t, np.sin(t), length=3, reach=2)
    layer = NeuralDDE(MLP(1), 1.0, learn_delays=(0.5, 2), method="rk4", dt=0.25)
    on_gpu = windows.train(copy.deepcopy(layer).cuda(), steps=5)
    np.testing.assert_allclose(on_gpu, windows.train(layer, steps=5), rtol=1e-3)
