"""A float32 problem puts no float64 on its device. `test_gpu.py` tries a real one."""

import pytest
import torch
from pretend_device import pretending

import nddekit as nk

RK4 = {"method": "rk4", "dt": 0.25}
HISTORIES = {
    "tensor": lambda x: x,
    "function": lambda x: lambda s: x * s.to(x).cos()[:, None, None],
    "series": lambda x: nk.Series([-1, 0], torch.stack([0 * x, x])),
    "solution": lambda x: nk.solve(nk.DDE(lambda t, x: -x), x, [-1, 0], **RK4),
}


def results(device, history, **options):
    x = torch.tensor([[0.5, -0.3], [0.2, 0.9]]).to(device).requires_grad_()
    weight = torch.tensor([[-1.0, 0.5], [0.3, -2.0]]).to(device).requires_grad_()
    tau = torch.tensor(0.4).to(device).requires_grad_()
    u = nk.Series([0, 0.33, 2], [0, 1, 1], kind="previous")

    def field(t, x, y, z):
        return (y @ weight).tanh() - 0.1 * (z - 0.25).sign() + t.sin() + u(t - tau)

    model = nk.DDE(field, torch.stack([tau, tau / 2]))
    solution = nk.solve(model, HISTORIES[history](x), torch.arange(2).to(device) * 1, **options)
    value = solution.x[-1] + solution(0.5)
    assert value.device == x.device
    return [part.cpu() for part in (value, *torch.autograd.grad(value.sum(), [x, weight, tau]))]


def test_the_pretend_device_refuses_float64():
    with pretending() as device, pytest.raises(TypeError, match="no float64"):
        torch.ones(1).to(device) * torch.ones(()).to(device).double()


@pytest.mark.parametrize(
    ("history", "options"),
    [
        *[(history, RK4) for history in HISTORIES],
        ("tensor", {"rtol": 1e-3}),
        ("tensor", {**RK4, "gradient": "backprop"}),
    ],
    ids=str,
)
def test_a_device_without_float64_gives_what_the_cpu_gives(history, options):
    with pretending() as device:
        found = results(device, history, **options)
    torch.testing.assert_close(found, results("cpu", history, **options), rtol=2e-3, atol=2e-3)
