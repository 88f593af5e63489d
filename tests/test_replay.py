"""A field that is compiled gives what it gives on tensors, and any other stays on tensors."""

import collections
import copy
import functools
import itertools
import logging
import math
import random
import signal
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from reference import leaf
from torch import nn

import nddekit as nk
from nddekit.backends.replay import driver, machine

RK4 = {"method": "rk4", "dt": 0.25}
TIMES = [0, 0.45, 1]


def both_ways(model, history, tensors, times=TIMES, **options):
    """For the compiled engine and then for tensors: x, and its gradient in each of the tensors."""
    found = []
    for compiled in (True, False):
        past = history() if callable(history) else history
        solution = nk.solve(model, past, times, compiled=compiled, **options)
        assert solution.compiled == compiled, solution.reason
        weights = torch.linspace(0.5, 1.5, solution.x.numel()).view_as(solution.x)
        gradients = torch.autograd.grad((weights * solution.x).sum(), tensors, allow_unused=True)
        found.append([solution.x.detach(), *gradients])
    return found


def assert_same(found, tolerance):
    largest = max(x.abs().max() for x in found[1] if x is not None)
    for ours, theirs in zip(*found, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert (ours - theirs).abs().max() <= tolerance * (theirs.abs().max() + 0.01 * largest)


def written(g, h):
    out = torch.zeros_like(g)
    out[..., 0] = h[..., 1]
    out[..., 1:] += g[..., :-1]
    view = out[..., 2]
    view.mul_(h[..., 0])
    return out


def batch_norm(g, p):
    statistics = p.v.new_tensor([[0.1, 0.2, 0.3], [1, 2, 3]])
    return F.batch_norm(g.reshape(-1, 3), *statistics, p.v, p.W[0]).view_as(g)


def gru(g, h, p):
    W = torch.cat([p.W, p.W.T, -p.W])
    return torch.gru_cell(g, h, W, W.flip(0), p.v.repeat(3), p.W.flatten())


MASK = torch.tensor([True, False, True])
# Each maps two tensors (..., 3) to a third, and may use the parameters p: W, v and s.
SMOOTH = {
    "arithmetic": lambda g, h, p: 1 - g * h / (2 + h * h) - torch.sub(g, h, alpha=0.3) + -h,
    "powers": lambda g, h, p: g**3 + (1 + h.square()) ** -1.5 + 2**g + (2 + g.exp()) ** p.s,
    "roots": lambda g, h, p: (1 + g * g).sqrt() + (1 + h**2).rsqrt() + (3 + g.cosh()).reciprocal(),
    "logarithms": lambda g, h, p: g.exp().log1p() + h.cosh().log() + g.expm1() + h.sinh().asinh(),
    "angles": lambda g, h, p: g.atan() * h.cos() + h.erf() + torch.lerp(g, h, 0.3),
    "sigmoids": lambda g, h, p: g.sigmoid() + F.silu(h) + F.logsigmoid(g) + F.tanhshrink(h),
    "softplus": lambda g, h, p: F.softplus(g) + F.softplus(h, 2.0, 30.0) + F.mish(h),
    "gelu": lambda g, h, p: F.gelu(g) + F.gelu(h, approximate="tanh"),
    "linear": lambda g, h, p: F.linear(g, p.W, p.v) + F.linear(h, p.W.tanh()),
    "products": lambda g, h, p: g @ p.W + (p.W @ h[..., None])[..., 0] + (h @ p.v)[..., None],
    "states' products": lambda g, h, p: (g[..., None] @ h[..., None, :]).mean(-2),
    "sums": lambda g, h, p: g.sum(-1, keepdim=True) * h.mean() + p.s,
    "norm": lambda g, h, p: F.layer_norm(g + p.v, [3], p.v, p.W[0], eps=0.1),
    "indexing": lambda g, h, p: g[..., [2, 0, 0]] * h.flip(-1) + h.roll(1, -1) * p.W[1, 2],
    "joining": lambda g, h, p: torch.stack(torch.cat([g, h], -1).unbind(-1)[1:4], -1) * p.v.exp(),
    "reshaping": lambda g, h, p: g.reshape(-1, 3).T.flatten().view_as(g) + h.chunk(3, -1)[1],
    "writing": lambda g, h, p: written(g, h),
    "runs": lambda g, h, p: (
        g.cumsum(-1) + F.pad(h.diff(), (1, 0), value=0.3) + g.var(-1, keepdim=True)
    ),
    "einsum": lambda g, h, p: torch.einsum("...i,ij,...j->...j", g, p.W, h).addcmul(g, h, value=2),
    "masks": lambda g, h, p: torch.where(MASK, g, p.v) + h.masked_fill(MASK, 0.5).where(~MASK, g),
    "fills": lambda g, h, p: (
        torch.full_like(g, 0.3) * h.new_full([3], 2) + F.glu(torch.cat([g, h], -1))
    ),
    "more norms": lambda g, h, p: F.rms_norm(g, [3], p.v, 0.1) + batch_norm(h, p),
    "gru": lambda g, h, p: gru(g.reshape(-1, 3), h.reshape(-1, 3), p).view_as(g),
    "casts": lambda g, h, p: (g.double() * p.s.double()).to(h) + h.new_tensor([1, 2, 3]),
}
CORNERED = {
    "relu": lambda g, h, p: F.relu(g) + F.leaky_relu(h, 0.2) + F.relu(g - h, inplace=True),
    "elu": lambda g, h, p: F.elu(g, 0.7) + F.selu(h) + F.celu(g, 2.0) + F.softsign(h),
    "clamps": lambda g, h, p: (
        g.clamp(-0.3, 0.4) + h.clamp(min=p.v) + F.hardtanh(3 * g) + F.relu6(h)
    ),
    "extremes": lambda g, h, p: torch.maximum(g, h) - torch.min(g, p.v) + h.abs(),
    "hard": lambda g, h, p: F.hardswish(9 * g) + h,
    "prelu": lambda g, h, p: F.prelu(g, p.s.reshape(1)),
}
LENGTHS = {
    "lengths": lambda g, h, p: (
        g * h.norm() + g.norm(dim=-1, keepdim=True) + torch.linalg.vector_norm(h, 2, -1)[..., None]
    ),
    "std": lambda g, h, p: g + g.std(-1, keepdim=True) + torch.std(h, correction=0) + h.var(False),
}


class RandomField(nn.Module):
    def __init__(self, operations, draw):
        super().__init__()
        self.W = nn.Parameter(torch.randn(3, 3) / 2)
        self.v = nn.Parameter(torch.randn(3) / 2)
        self.s = nn.Parameter(torch.rand(()))
        self.steps = [(f, draw(range(4 + n), 2)) for n, f in enumerate(operations)]

    def forward(self, t, x, y, z):
        values = [x, y, z, x * torch.sin(2 * t + self.s)]
        for operation, (i, j) in self.steps:
            values.append(torch.tanh(operation(values[i], values[j], self) / 2))
        return sum(values[4:]) - 0.1 * x


def random_problem(operations, seed, shape, dtype):
    torch.manual_seed(seed)
    field = RandomField(operations, random.Random(seed).sample).to(dtype)
    model = nk.DDE(field, [0.3, 0.55])
    values = torch.randn(4, *shape, dtype=dtype, requires_grad=True)
    history = functools.partial(nk.Series, np.linspace(-0.6, 0, 4), values)
    return model, history, [values, *model.parameters()]


@pytest.mark.parametrize("name", SMOOTH | CORNERED)
def test_each_operation(name):
    problem = random_problem([(SMOOTH | CORNERED)[name]], 0, (2, 3), torch.float64)
    assert_same(both_ways(*problem, method="euler", dt=0.5), 1e-13)


@pytest.mark.parametrize("name", CORNERED.keys())
def test_a_state_that_rests_on_a_corner(name):
    model, _, tensors = random_problem([CORNERED[name]], 0, (3,), torch.float64)
    rest = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    assert_same(both_ways(model, rest, [rest, *tensors[1:]], method="euler", dt=0.5), 1e-13)


@pytest.mark.parametrize("name", LENGTHS)
@pytest.mark.parametrize("size", [0, 1])
def test_lengths_also_at_zero(name, size):
    model = nk.DDE(lambda t, x, y: -LENGTHS[name](x, y, None), 0.3)
    history = leaf([[size, 0.3 * size, -size], [0.0, 0.0, 0.0]])
    assert_same(both_ways(model, history, [history], **RK4), 1e-13)


@pytest.mark.parametrize("count", [1, 3])
def test_group_norm(count):
    def operation(g, h, p):
        channels = torch.stack([g, h, g * h], -1)
        return F.group_norm(channels, count, p.v, p.W[0], 0.1)[..., 0]

    assert_same(both_ways(*random_problem([operation], 0, (2, 3), torch.float64), **RK4), 1e-13)


def test_hardsigmoid():
    history = leaf([-4.0, -3.0, 0.0, 1.0, 3.0, 4.0])
    found = both_ways(nk.DDE(lambda t, x, y: F.hardsigmoid(y), 2.0), history, [history], **RK4)
    assert_same(found, 1e-7)  # PyTorch's slope is 1/6 in float32, whatever the dtype


@pytest.mark.parametrize("seed", range(12))
def test_random_fields(seed):
    draw = random.Random(seed)
    dtype = [torch.float32, torch.float64][seed % 2]
    adaptive = seed % 3 == 0
    table = SMOOTH if adaptive else SMOOTH | CORNERED
    names = draw.sample(sorted(table.keys() - ({"powers"} if adaptive else set())), 3)
    shape = draw.choice([(3,), (5, 3), (2, 2, 3)])
    problem = random_problem([table[name] for name in names], seed, shape, dtype)
    found = both_ways(*problem, **({} if adaptive else RK4))
    eps = torch.finfo(dtype).eps
    assert_same(found, (1e-3 if eps > 1e-10 else 1e-5) if adaptive else 300 * eps)


def test_poles_that_cannot_become_jumps():
    K, n = leaf(2.0), leaf(2.5)
    model = nk.DDE(
        lambda t, x, y: y**n / (K**n + y**n) - (x / y).log() + (x / 9).tan() - x.relu(), 0.3
    )
    assert_same(both_ways(model, 0.8, [K, n, model.delays], **RK4), 1e-13)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("function", [torch.tanh, torch.sigmoid, F.softplus])
def test_functions_keep_their_digits_at_every_size(function, dtype):
    sizes = torch.logspace(-20, 1.9, 500, dtype=dtype)
    g = torch.cat([-sizes, sizes, sizes.new_tensor([0, 1e30])])
    model = nk.DDE(lambda t, x, y: function(y), 1.0)
    solution = nk.solve(model, g, [0, 1], x0=0 * g, method="euler", dt=1)
    assert solution.compiled
    assert torch.allclose(solution.x[-1], function(g), 8 * torch.finfo(dtype).eps, 0)


@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_batch_in_blocks(coupled, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    net, rate = nk.layers.MLP(2, hidden=(37, 64)).double(), leaf([0.1, 0.2])
    model = nk.DDE(lambda t, x, y: net(t, x, y.flip(0) if coupled else y) - rate * x * t, 0.3)
    history = torch.randn(101, 2, dtype=torch.float64, requires_grad=True)
    tensors = [history, rate, model.delays, *net.parameters()]
    assert_same(both_ways(model, history, tensors, **RK4), 1e-13)
    assert (nk.solve(model, history, TIMES, **RK4).run.plan.blocks > 1) != coupled


@pytest.mark.parametrize("states", [1, 2, 4, 8])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_rows_that_end_within_a_vector(states, dtype, tolerance):
    torch.manual_seed(0)
    model = nk.DDE(nk.layers.MLP(states, hidden=[3]).to(dtype), 0.3)
    history = torch.randn(131, states, dtype=dtype, requires_grad=True)
    assert_same(both_ways(model, history, [history, *model.parameters()], **RK4), tolerance)


@pytest.mark.parametrize("options", [RK4, {}])
def test_records_that_do_not_fit_are_made_again(options, monkeypatch):
    monkeypatch.setattr(machine, "TAPE_BYTES", 1)
    model = nk.DDE(nk.layers.MLP(2, hidden=[3]).double(), 0.3)
    found = both_ways(model, torch.ones(2).double(), list(model.parameters()), **options)
    assert_same(found, 1e-11)


def test_memory_grows_in_the_solve_and_in_the_sweep():
    # At rest the steps are long, and only the gradient needs thousands of them.
    w, x0 = leaf(40.0), leaf([0.0, 0.0])
    model = nk.DDE(lambda t, x: w * torch.stack([x[1], -x[0]]))
    (gradient,) = torch.autograd.grad(nk.solve(model, x0, [0, 10]).x[-1, 0], x0)
    assert gradient.tolist() == approx([math.cos(400), math.sin(400)], abs=1e-4)
    assert nk.solve(model, [1.0, 0.0], [0, 100]).x[-1, 0].item() == approx(math.cos(4000), abs=1e-3)


def test_a_solve_that_outgrows_its_memory_goes_to_tensors(monkeypatch):
    monkeypatch.setattr(driver.Replay, "most_bytes", 1e6)
    solution = nk.solve(nk.DDE(lambda t, x: 1 + 0 * x), 0.0, [0, 3], method="euler", dt=0.004)
    assert "memory" in solution.reason and solution.x[-1].item() == approx(3)


def test_changes_are_seen_by_the_next_solve_and_not_by_the_last():
    class Field(nn.Module):
        scale = 1.0
        a = leaf(1.0)
        delayed = True

        def forward(self, t, x, y):
            return -self.scale * self.a * (y if self.delayed else x)

    field = Field()
    model = nk.DDE(field, 1.0)
    first = nk.solve(model, 1.0, [0, 1])
    field.scale = 2.0
    field.a.data.fill_(1.5)
    second = nk.solve(model, 1.0, [0, 1])
    field.delayed = False
    third = nk.solve(model, 1.0, [0, 1])
    assert first.compiled and second.compiled and third.compiled
    assert [s(1.0).item() for s in (first, second, third)] == approx(
        [0, -2, math.exp(-3)], abs=1e-7
    )
    assert torch.autograd.grad(first.x[-1], field.a)[0].item() == approx(-1)


def test_a_frozen_field_keeps_no_tape_until_it_thaws():
    weight = torch.tensor(-1.0, dtype=torch.float64)
    model = nk.DDE(lambda t, x, y: weight * y, torch.tensor(1.0))
    assert not nk.solve(model, 1.0, [0, 1]).run.plan.script.lanes
    weight.requires_grad_()
    nk.solve(model, 1.0, [0, 1]).x[-1].backward()  # x(1) = 1 + weight
    assert weight.grad.item() == pytest.approx(1)


def test_tensors_made_from_others_in_the_field():
    u = leaf(0.0)
    u.register_hook(lambda g: 10 * g)
    v = u + 1
    solution = nk.solve(nk.DDE(lambda t, x, y: -(u.exp() * v) * y, 1.0), 1.0, [0, 1.5])
    assert solution.compiled
    solution(1.5).backward()
    solution(1.5).backward()
    assert u.grad.item() == approx(2 * 10 * 2 * -1.25)


@pytest.mark.parametrize("fill", [torch.full_like, lambda x, t: x.new_full(x.shape, t)])
def test_the_time_as_a_column(fill):
    solution = nk.solve(nk.DDE(lambda t, x: fill(x, t)), torch.zeros(3, 1), [0, 2])
    assert solution.compiled and solution.x[-1].flatten().tolist() == approx([2] * 3)


def test_late_times_keep_their_digits_in_float32():
    solution = nk.solve(nk.DDE(lambda t, x: torch.cos(t) + 0 * x), torch.zeros(1), [1e6, 1e6 + 2])
    assert solution.compiled
    assert solution.x[-1].item() == approx(math.sin(1e6 + 2) - math.sin(1e6), abs=1e-4)


def test_a_pulse_is_not_stepped_over():
    model = nk.DDE(lambda t, x: torch.exp(-(((t - 37) / 0.01) ** 2)))
    solution = nk.solve(model, 1.0, [0, 100])
    assert solution.compiled
    assert solution.x[-1].item() == approx(1 + 0.01 * math.sqrt(math.pi), rel=1e-6)


def test_the_rest_of_a_solution_agrees():
    model, history = nk.DDE(nk.layers.MLP(2).double(), 0.3), torch.randn(3, 2).double()
    found = []
    for compiled in (True, False):
        first = nk.solve(model, history, [0, 1], compiled=compiled, **RK4)
        later = nk.solve(model, first, [1, 2], compiled=compiled, **RK4)
        s = leaf(1.3)
        gradients = torch.autograd.grad(later(s).sum(), [s, *model.parameters()])
        twin = copy.deepcopy(later)
        assert twin.compiled == compiled
        found.append([later.mesh, later.breakpoints, later.costate()[1], twin(1.7), *gradients])
    assert_same(found, 1e-12)


def test_an_interrupt_stops_a_long_solve(interruptible):
    model, history = nk.DDE(nk.layers.MLP(2, hidden=(256, 256)), 1.0), torch.ones(64, 2)
    timer = threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])
    with torch.no_grad(), pytest.raises(KeyboardInterrupt):
        timer.start()
        nk.solve(model, history, [0, 2000], method="rk4", dt=0.1)
    assert nk.solve(model, history, [0, 1], **RK4).x.isfinite().all()


class Counting(nn.Module):
    calls = 0

    def forward(self, t, x, y):
        self.calls += 1
        return -y * self.calls


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, g: -g)


def hooked():
    net = nn.Linear(2, 2)
    net.register_forward_hook(lambda module, args, output: 2 * output)
    return lambda t, x, y: net(y)


def without_gradient(t, x, y):
    with torch.no_grad():
        rate = x * x
    return -rate * y


def forgiving(t, x, y):
    try:
        return -y * x.sum().item()
    except Exception:
        return -y


def bump(counter, t, x, y):
    counter.numpy()[0] += 1
    return counter.clone() * y


def using(thing, field):
    return lambda: functools.partial(field, thing())


REFUSED = {
    "unknown": (lambda: lambda t, x, y: -y.cumprod(-1), "`cumprod`"),
    "branch": (lambda: lambda t, x, y: -y if t < 0.5 else y, "`lt`"),
    "float": (lambda: lambda t, x, y: math.sin(t) * y, "Python's numbers"),
    "caught": (lambda: forgiving, "Python's numbers"),
    "jump": (lambda: lambda t, x, y: -y.sign(), "`sign`"),
    "quotient": (lambda: lambda t, x, y: -y / y.abs(), "divisor"),
    "direction": (lambda: lambda t, x, y: -y / y.norm(), "divisor"),
    "1-norm": (lambda: lambda t, x, y: -y * y.norm(1), "a norm other"),
    "inverted": (lambda: lambda t, x, y: (y + 3).abs().sin() / (y + 3), "divisor"),
    "levelled": (lambda: lambda t, x, y: (1 / y).atan(), "divisor"),
    "detach": (lambda: lambda t, x, y: -y.detach() * x, "`detach`"),
    "no_grad": (lambda: without_gradient, "gradients on or off"),
    "backward": (lambda: lambda t, x, y: Reversed.apply(y), "backward pass of its own"),
    "hook": (hooked, "hooks"),
    "dropout": (lambda: lambda t, x, y: F.dropout(y), "random"),
    "torch.rand": (lambda: lambda t, x, y: torch.rand(2) * y, "random"),
    "random": (lambda: lambda t, x, y: random.random() * y, "random"),
    "np.random": (lambda: lambda t, x, y: np.random.rand() * y, "random"),
    "generator": (
        using(lambda: np.random.default_rng(0), lambda g, t, x, y: g.random() * y),
        "random",
    ),
    "attribute": (Counting, "`calls`"),
    "list": (using(list, lambda log, t, x, y: log.append(0) or len(log) * y), "a list"),
    "array": (using(lambda: np.ones(1), lambda n, t, x, y: np.add(n, 1, n)[0] * y), "ndarray"),
    "logging": (lambda: lambda t, x, y: logging.debug("called") or y, "`logging`"),
    "logger": (
        using(lambda: logging.getLogger("f"), lambda f, t, x, y: f.debug("") or y),
        "Logger`",
    ),
    "deque": (using(collections.deque, lambda log, t, x, y: log.append(0) or y), "`deque`"),
    "counter": (using(collections.Counter, lambda n, t, x, y: n.update("a") or y), "`Counter`"),
    "iterator": (using(itertools.count, lambda n, t, x, y: next(n) * y), "`count`"),
    "tensor": (using(lambda: torch.ones(()), lambda n, t, x, y: n.add_(1).clone() * y), "`add_`"),
    "memory": (using(lambda: torch.ones(1), bump), "`numpy`"),
    "batch norm": (using(lambda: nn.BatchNorm1d(2), lambda f, t, x, y: f(y)), "writes"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_fields_run_as_if_no_call_had_been_recorded(name):
    make, reason = REFUSED[name]
    solutions = []
    for compiled in (True, False):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        history = torch.tensor([[1.0, 2.0], [0.5, 1.0]])
        model = nk.DDE(make(), 0.3)
        solutions.append(nk.solve(model, history, TIMES, compiled=compiled, method="euler", dt=0.5))
    assert not solutions[0].compiled and reason in solutions[0].reason
    assert torch.equal(solutions[0].x, solutions[1].x)


def test_a_jump_that_no_operation_shows_is_left_to_tensors():
    model = nk.DDE(lambda t, x, y: -torch.tanh(1e30 * y), 1.0)
    assert nk.solve(model, 0.5, [0, 3]).reason == "The field seems to jump."


@pytest.mark.parametrize("seed", [48, 162, 210])
def test_a_float32_gradient_in_a_delay_that_nearly_cancels(seed):
    def by_delays(dtype, **options):
        draw = random.Random(seed)
        operations = [SMOOTH[name] for name in draw.sample(sorted(SMOOTH.keys() - {"powers"}), 3)]
        shape = draw.choice([(3,), (5, 3), (2, 2, 3)])
        model, history, (values, *_) = random_problem(operations, seed, shape, torch.float32)
        model.field.to(dtype)
        values.data = values.data.to(dtype)
        x = nk.solve(model, history(), TIMES, **options).x
        weights = torch.linspace(0.5, 1.5, x.numel()).view_as(x)
        return torch.autograd.grad((weights * x).sum(), model.delays)[0]

    fine = by_delays(torch.float64, method="rk4", dt=0.002)
    assert (by_delays(torch.float32) - fine).abs().max() < 1e-3 * fine.abs().max()


@pytest.mark.parametrize("options", [{}, RK4])
def test_only_the_last_write_to_an_entry_has_a_gradient(options, each_backend):
    def field(t, x, y):
        rate = torch.zeros_like(x)
        rate[[0, 0, 1]] += y  # which is (y[1], y[2], 0)
        return rate

    start = leaf([1.0, 2.0, 3.0])
    total = nk.solve(nk.DDE(field, 1.0), start, [0, 1], **options).x[-1].sum()
    assert total.item() == approx(11)
    assert torch.autograd.grad(total, start)[0].tolist() == approx([1, 2, 2])


def test_steps_stop_on_the_corners_of_an_operation_in_place():
    """Until t = 1 the delayed state is the history s, so x(1) is the integral of relu(s + c)."""
    c = torch.tensor(0.37, dtype=torch.float64, requires_grad=True)
    model = nk.DDE(lambda t, x, y: F.relu(y + c, inplace=True), 1.0)
    line = nk.Series([-1, 0], torch.tensor([[-1.0], [0.0]], dtype=torch.float64))
    solution = nk.solve(model, line, [0, 1])
    assert solution.compiled
    assert torch.autograd.grad(solution.x[-1, 0], c)[0].item() == pytest.approx(0.37, rel=1e-7)
