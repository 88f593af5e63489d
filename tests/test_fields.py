"""Models written in PyTorch: shapes, dtypes, and fields that do awkward things."""

import math

import pytest
import torch
from pytest import approx
from reference import leaf
from torch import nn

import nddekit as nk
from nddekit.backends.replay import translation
from nddekit.backends.tensor.switches import follower

pytestmark = pytest.mark.usefixtures("each_backend")
RK4 = {"method": "rk4", "dt": 0.1}
IMAGES = (4, 16, 16, 2)  # a state for which the sweep repeats the field's calls, to save memory


class Net(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 2))

    def forward(self, t, x, y):
        return self.net(torch.cat([x, y], -1))


def gradients(model, history, **options):
    torch.manual_seed(1)
    loss = nk.solve(model, history, [0, 0.45, 1], **options).x.square().sum()
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3, 4), (5000,)])
def test_any_shape_and_dtype(shape, dtype, gradient):
    def field(t, x, y):
        assert (t.dtype, x.shape, y.dtype) == (torch.float64, shape, dtype)
        return -y

    history, model = torch.ones(shape, dtype=dtype, requires_grad=True), nk.DDE(field, 1.0)
    x = nk.solve(model, history, [0, 1.5], gradient=gradient).x
    assert (x.shape, x.dtype) == ((2, *shape), dtype)
    x[-1].sum().backward()
    assert torch.allclose(history.grad, torch.tensor(-0.375, dtype=dtype), atol=1e-5)
    assert model.delays.grad.item() == approx(-0.5 * history.numel(), rel=1e-4)


def test_numbers_follow_the_dtype_of_the_network():
    assert nk.solve(nk.DDE(Net(), 0.3), [1.0, 2.0], [0, 1]).x.dtype == torch.float32


def test_one_member_cannot_hide_behind_the_others():
    rate = torch.zeros(10_000, dtype=torch.float64)
    rate[0] = 20
    history = torch.where(rate > 0, 1e-3, 1.0).double()
    x = nk.solve(nk.DDE(lambda t, x: rate * torch.cos(rate * t) * x), history, [0, 2]).x
    assert x[-1, 0].item() == approx(1e-3 * math.exp(math.sin(40)), rel=1e-5)


@pytest.mark.parametrize("tau", [0.33, 0.03])
@pytest.mark.parametrize("options", [RK4, {"method": "euler", "dt": 0.1}, {"rtol": 1e-9}])
@pytest.mark.parametrize("shape", [(3, 2), IMAGES])
def test_the_adjoint_equals_backprop(options, tau, shape):
    model, history = nk.DDE(Net().double(), tau), torch.randn(shape, dtype=torch.float64)
    expected = gradients(model, history, gradient="backprop", **options)
    error = (gradients(model, history, **options) - expected).abs().max()
    assert error < (1e-11 if "dt" in options else 1e-7) * expected.abs().max()


@pytest.mark.parametrize(("shape", "repeated"), [((3, 2), False), (IMAGES, True)])
def test_only_large_graphs_are_made_again_by_the_sweep(shape, repeated):
    net, calls = Net().double(), []
    net.register_forward_hook(lambda *_: calls.append(None))
    solution = nk.solve(nk.DDE(net, 0.3), torch.randn(shape).double(), [0, 1], **RK4)
    calls.clear()
    solution.x.sum().backward()
    assert (len(calls) >= solution.evaluations) == repeated


def test_a_relay_whose_graphs_are_made_again():
    history, tau = torch.full((8, 32, 32), 0.5).double(), leaf(1.0)
    x = nk.solve(
        nk.DDE(lambda t, x, y: -x - y.mean().sign(), tau), history, [0, 2], method="rk4", dt=0.02
    ).x
    x[-1].mean().backward()
    assert tau.grad.item() == approx(-3 * math.exp(-1), rel=1e-6)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(8)])
def test_random_and_stateful_fields(layer):
    model, history = nk.DDE(Net(layer).double(), 0.3), torch.randn(256, 8, 2, dtype=torch.float64)
    expected = gradients(model, history, gradient="backprop", **RK4)
    assert gradients(model, history, **RK4) == approx(expected, abs=1e-9)


def test_dropout_needs_fixed_steps():
    with pytest.raises(ValueError, match="dropout"):
        nk.solve(nk.DDE(Net(nn.Dropout()), 0.3), torch.ones(2), [0, 1])


def test_a_field_on_tensors_that_changes_before_backward():
    a, scale = leaf(1.0), 1.0
    model = nk.DDE(lambda t, x: -scale * a * x)
    x = nk.solve(model, torch.ones(8, 64, 64), [0, 1], compiled=False, **RK4).x
    scale = 2.0
    with pytest.raises(RuntimeError, match="changed since the solve"):
        x.sum().backward()


@pytest.mark.parametrize("shape", [(2,), IMAGES])
@pytest.mark.parametrize("options", [{}, RK4])
@pytest.mark.parametrize("change", ["data", "new data", "optimiser", "constant"])
def test_a_gradient_belongs_to_the_weights_that_were_solved_with(change, options, shape):
    a, gain = leaf(0.5), torch.tensor(1.0)
    spread = gain.expand(shape)
    model = nk.DDE(lambda t, x: -spread * a * a * t * x)  # at t = 0 no change shows
    x = nk.solve(model, torch.ones(shape).double(), [0, 2], **options).x
    if change == "data":
        a.data.add_(1)
    elif change == "new data":
        a.data = a.data + 1
    elif change == "optimiser":
        a.grad = -torch.ones_like(a)
        torch.optim.SGD([a], lr=1).step()
    else:
        gain.data.add_(1)
    assert torch.autograd.grad(x[-1].mean(), a)[0].item() == approx(-2 * math.exp(-0.5), rel=1e-5)
    assert a + gain == 2.5


def test_a_tensor_that_is_first_used_late():
    early, u = leaf(1.0), leaf(0.0)
    late = u.exp()
    model = nk.DDE(lambda t, x: early if t < 0.97 else late)
    x = nk.solve(model, 0.0, [0, 3], method="euler", dt=0.25).x[-1]
    assert [g.item() for g in torch.autograd.grad(x, [early, late, u])] == approx(
        [0.97, 2.03, 2.03]
    )


def test_a_tensor_and_its_ancestor_are_not_counted_twice():
    u = leaf(0.0)
    u.register_hook(lambda g: 10 * g)
    tau = u.exp()
    nk.solve(nk.DDE(lambda t, x, y: -tau * (1 + u) * y, tau), 1.0, [0, 1.5]).x[-1].backward()
    assert u.grad.item() == approx(10 * (-1.25 - 1.25 - 0.5))


def test_a_field_with_its_own_autograd_function():
    class Negate(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: -x)
        backward = staticmethod(lambda ctx, g: -g)

    u = leaf(0.0)
    a = u.exp()
    nk.solve(nk.DDE(lambda t, x, y: Negate.apply(a) * y, 1.0), 1.0, [0, 1.5]).x[-1].backward()
    assert u.grad.item() == approx(-1.25)


def test_delays_given_one_by_one_stay_live():
    tau = nn.Parameter(leaf(2.0))
    model = nk.DDE(lambda t, x, y, z: -y, [tau, 0.5])
    assert len(list(model.parameters())) == 2
    with torch.no_grad():
        tau.fill_(1.0)
    nk.solve(model, 1.0, [0, 1.5]).x[-1].backward()
    assert tau.grad.item() == approx(-0.5)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (lambda t, x: x, "must take 3 arguments"),
        (lambda t, x, y: x.sum(), r"shape \(\) for a state of shape \(2,\)"),
        (lambda t, x, y: 1.0, "must return a tensor"),
    ],
)
def test_bad_fields(field, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nk.solve(nk.DDE(field, 1.0), [1.0, 2.0], [0, 1])


RAMPS = {
    "relu": torch.relu,
    "in place": nn.ReLU(inplace=True),
    "leaky": lambda g: 2 * nn.functional.leaky_relu(g, 0.5) - g,
    "prelu": lambda g: 2 * nn.functional.prelu(g, g.new_tensor([0.5])) - g,
    "abs": lambda g: (g + g.abs()) / 2,
    "clamp": lambda g: g.clamp(0, 9),
    "clamp_max": lambda g: g - g.clamp_max(0),
    "hardtanh": lambda g: nn.functional.hardtanh(g, 0, 9),
    "maximum": lambda g: torch.maximum(g, 0 * g),
    "min": lambda g: g - torch.min(g, 0 * g),
    "norm": lambda g: (g + g.norm()) / 2,
    "amax": lambda g: torch.stack([g, 0 * g]).amax(0),
    "root": lambda g: (g + g.square().sqrt()) / 2,
    "mask": lambda g: g * (g > 0),
}


@pytest.mark.parametrize("ramp", RAMPS)
def test_a_corner_does_not_spoil_the_gradient(ramp):
    # x = e^t / 2 until it reaches c, and then rises at the rate c.
    c = leaf(1.0)
    nk.solve(nk.DDE(lambda t, x: x - RAMPS[ramp](x - c)), 0.5, [0, 2]).x[-1].backward()
    assert c.grad.item() == approx(2 - math.log(2), abs=1e-5)


def test_nor_do_very_many_corners(monkeypatch):
    for module in (follower, translation):
        monkeypatch.setattr(module, "FLOAT64_CORNERS", 100)
    c = leaf(1.0)
    model = nk.DDE(lambda t, x: x - torch.relu(x - c))
    nk.solve(model, torch.full((1000,), 0.5).double(), [0, 2]).x[-1].mean().backward()
    assert c.grad.item() == approx(2 - math.log(2), abs=1e-5)


@pytest.mark.parametrize("seed", range(2))
def test_a_float32_relu_network_gets_its_gradient_to_the_tolerance(seed):
    torch.manual_seed(seed)
    field, x = nk.layers.MLP(2, activation=torch.nn.ReLU), torch.randn(2)
    for weights in field.parameters():
        weights.data *= 1.5

    def gradient(x, **options):
        model = nk.DDE(field.to(x.dtype), 0.4)
        loss = nk.solve(model, x, [0, 3], **options).x[-1].square().sum()
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])

    fine = gradient(x.double())
    assert (gradient(x) - fine).abs().max() < 3e-4 * fine.abs().max()


def test_nothing_needs_a_gradient(gradient):
    model = nk.DDE(lambda t, x, y: -y, torch.tensor(1.0))
    x = nk.solve(model, 1.0, [0, 1.5], gradient=gradient).x
    assert not x.requires_grad and x[-1].item() == approx(-0.375)


def test_a_field_that_remembers_its_calls():
    a, calls = leaf(1.0), []

    def field(t, x):
        calls.append(None)
        return a * (0 * x + (1.0 if len(calls) < 100 else 2.0))

    x = nk.solve(nk.DDE(field), 0.0, [0, 200], method="euler", dt=1).x[-1]
    assert torch.autograd.grad(x, a)[0].item() == approx(x.item())  # as x is linear in a


def halving(t, x, y):
    x *= 0.5
    return -x


@pytest.mark.parametrize("field", [halving, lambda t, x, y: torch.vmap(torch.neg)(x) / 2])
def test_a_field_may_write_to_its_state_or_map_over_it(field, gradient):
    x0 = leaf([1.0])
    nk.solve(nk.DDE(field, 1.0), x0, [0, 2], gradient=gradient).x[-1].backward()
    assert x0.grad.item() == approx(math.exp(-1))


def test_a_hook_on_a_tensor_within_the_field():
    a = leaf(1.0)

    def field(t, x):
        value = a * torch.ones_like(x)
        if value.requires_grad:
            value.register_hook(lambda g: g / 2)
        return value

    nk.solve(nk.DDE(field), [0.0, 0.0], [0, 1], **RK4).x[-1, 0].backward()
    assert a.grad.item() == approx(0.5)
