"""Jumps and forcing in a field that is written in PyTorch, against closed forms."""

import itertools
import math

import numpy as np
import pytest
import torch
from pytest import approx
from reference import leaf
from scipy.special import ive
from torch import nn

import nddekit as nk
from nddekit.backends.tensor.switches import pulses

F32 = torch.float32
F64 = torch.float64
RK4 = {"method": "rk4", "dt": 0.07}
STEPPING = pytest.mark.parametrize("stepping", [{}, RK4], ids=["adaptive", "fixed"])
DTYPE = pytest.mark.parametrize("dtype", [F32, F64], ids=["float32", "float64"])


def end(field, history, span, delays=(), **options):
    return nk.solve(nk.DDE(field, delays), history, [0, span], **options).x[-1]


def slopes(x, *leaves):
    return [g.tolist() for g in torch.autograd.grad(x.sum(), leaves)]


def branch(g):
    if g > 0:
        return 1.0
    return -1.0


SIGNS = {
    "sign": torch.sign,
    "in place": lambda g: g.clone().sign_(),
    "where": lambda g: torch.where(g > 0, 1.0, -1.0),
    "masks": lambda g: (g >= 0).double() - (g < 0).double(),
    "both sides": lambda g: 1.0 * (g > 0) - 1.0 * (g <= 0),
    "heaviside": lambda g: 2 * torch.heaviside(g, torch.zeros_like(g)) - 1,
    "copysign": lambda g: torch.ones_like(g).copysign(g),
    "floor": lambda g: 2 * (g / 9).floor() + 1,
    "ceil": lambda g: 2 * (g / 9).ceil() - 1,
    "round": lambda g: 2 * (g / 9 + 0.5).round() - 1,
    "long": lambda g: 2 * (g / 9 + 1).long() - 1,
    "int": lambda g: 2 * int(g / 9 + 1) - 1,
    "floor division": lambda g: 2 * (g // 9) + 1,
    "remainder": lambda g: 2 * (g - g % 9) / 9 + 1,
    "fmod": lambda g: 2 * (g + 9 - (g + 9).fmod(9)) / 9 - 1,
    "bucketize": lambda g: 2 * torch.bucketize(g, torch.zeros(1, dtype=g.dtype)) - 1,
    "threshold": lambda g: nn.functional.threshold(g, 0, -2.0) - g.relu() + 1,
    "normalize": lambda g: nn.functional.normalize(g[None], dim=0)[0],
    "if": branch,
    "nested": lambda g: branch(g.sign() - 0.5),
}


def relay(x0, tau, c):
    """x(2) for x' = -x - sign(x(t - tau) - c), if it switches once, after x has fallen to c."""
    switch = ((x0 + 1) / (c + 1)).log() + tau
    return (x0 + 1) * math.exp(-2) + 1 - 2 * (switch - 2).exp()


@pytest.mark.parametrize("name", SIGNS)
def test_a_relay_whose_argument_is_a_straight_line(name):
    """Its crossing is then placed exactly. The second state is 2 (2 - tau - 0.4) - 2 at the end."""
    tau = leaf(0.7)

    def field(t, x, y):
        return torch.stack([1 + 0 * x[0], SIGNS[name](y[0] - 0.4) + 0 * x[0]])

    x = nk.solve(nk.DDE(field, tau), torch.zeros(2, dtype=torch.float64), [0, 2]).x[-1, 1]
    assert [x.item(), torch.autograd.grad(x, tau)[0].item()] == approx([-0.2, -2], rel=1e-5)


@pytest.mark.parametrize("name", SIGNS)
def test_every_way_to_write_a_relay(name):
    x0, tau, c = leaves = leaf(0.5), leaf(1.0), leaf(0.1)
    x = end(lambda t, x, y: -x - SIGNS[name](y - c), x0, 2, tau)
    assert x.item() == approx(relay(x0, tau, c).item(), abs=1e-6)
    assert slopes(x, *leaves) == approx(slopes(relay(x0, tau, c), *leaves), rel=1e-5)


@STEPPING
@DTYPE
def test_a_batch_of_relays_of_which_some_switch_together(stepping, dtype, gradient):
    x0 = torch.tensor([0.5, 0.5, 0.7, 0.3, 0.5, 0.9] * 2, dtype=dtype, requires_grad=True)
    tau, c = leaf(1.0), torch.full((12,), 0.1, dtype=dtype, requires_grad=True)
    weights = torch.arange(1, 13)
    x = end(lambda t, x, y: -x - (y - c).sign(), x0, 2, tau, gradient=gradient, **stepping)
    expected = slopes(weights * relay(x0, tau, c), x0, tau, c)
    for found, right in zip(slopes(weights * x, x0, tau, c), expected, strict=True):
        assert found == approx(right, rel=2e-4)


@STEPPING
def test_a_switch_on_the_present_state(stepping, gradient):
    """x rises at the rate a until it reaches c, and then at the rate 3."""
    x0, a, c = leaves = leaf(0.2), leaf(0.5), leaf(1.0)
    x = end(lambda t, x: torch.where(x < c, a, 3.0), x0, 2, gradient=gradient, **stepping)
    assert slopes(x, *leaves) == approx(slopes(c + 3 * (2 - (c - x0) / a), *leaves), rel=1e-6)


@STEPPING
@DTYPE
def test_a_dead_time_on_a_held_series(stepping, dtype, gradient):
    values, dead = leaf([0.0, 1, 1]), leaf(0.5)
    u = nk.Series([0, 1, 10], values, kind="previous")
    start = torch.zeros((), dtype=dtype)
    x = end(lambda t, x: u(t - dead) - x, start, 3, gradient=gradient, **stepping)
    by_dead, by_values = slopes(x, dead, values)
    assert by_dead == approx(-math.exp(-1.5), rel=1e-4)
    assert by_values[1] == approx(1 - math.exp(-1.5), rel=1e-4)


def test_the_times_of_a_window_and_the_period_of_a_sawtooth(gradient):
    on, off, period, never = leaves = leaf(1.0), leaf(1.2), leaf(0.8), leaf(50.0)

    def field(t, x):
        window = 3.0 if on < t < off else 0.0
        return window + t % period + (t > never)

    exact = 3 * (off - on) + 3 * period**2 / 2 + (3 - 3 * period) ** 2 / 2 + 0 * never
    x = end(field, 0.0, 3, gradient=gradient)
    assert x.item() == approx(exact.item())
    found = torch.autograd.grad(x, leaves, materialize_grads=True)
    assert [g.item() for g in found] == approx(slopes(exact, *leaves))


def test_a_switch_that_a_jump_in_the_history_throws(gradient):
    tau = leaf(1.0)
    x = end(lambda t, x, y: -y.sign(), 1.0, 1.5, tau, x0=-1.0, gradient=gradient)
    assert (x.item(), *slopes(x, tau)) == approx((-1.5, -2))


def test_a_switch_that_leaves_zero():
    """x = t until t = tau, and then sign(y) adds to its slope."""
    tau = leaf(1.0)
    assert slopes(end(lambda t, x, y: 1 + y.sign(), 0.0, 1.5, tau), tau) == approx([-1])


@STEPPING
@pytest.mark.parametrize("length", [2, 4, 6])
def test_a_chain_that_leaves_rest_on_a_switch_has_no_gradient(length, stepping):
    start = leaf(1.4)

    def field(t, x, y):
        inflow = torch.cat([1.0 * (t > start)[None], x[:-2]])
        return torch.cat([inflow - x[:-1], 1.0 * (y[-2:-1] > 0)])

    z = end(field, [0.0] * (length + 1), 3.5, 0.7, **stepping)[-1]
    with pytest.raises(nk.SolveError, match="not moving"):
        z.backward()


@STEPPING
def test_a_true_dip_after_rest_keeps_its_gradient(stepping):
    start = leaf(1.4)  # after which x = -sin(t - start)

    def field(t, x):
        return torch.stack([-(t - start).cos() * (t > start), 1.0 * (x[0] > 0)])

    z = end(field, [0.0, 0.0], 6, **stepping)[1]
    assert (z.item(), *slopes(z, start)) == approx((4.6 - math.pi, -1), rel=1e-4)


def test_a_relay_that_switches_many_times():
    """A triangle wave, whose k-th corner is at x0 + (2k - 1) tau."""
    x0, tau = leaf(0.3), leaf(0.5)
    x = end(lambda t, x, y: -y.sign(), x0, 10, tau)
    assert (x.item(), *slopes(x, x0, tau)) == approx((0.3, 1, 20))


def test_a_jump_that_at_first_has_no_effect():
    x0, tau = torch.linspace(0.2, 3, 20, dtype=F64), leaf(0.5)
    x = end(lambda t, x, y: torch.stack([-torch.ones_like(x0), (t > 2) * y[0].sign()]),
            torch.stack([x0, 0 * x0]), 4, tau)  # fmt: skip
    assert slopes(x[1], tau) == approx([2 * (x0 + 0.5 > 2).sum().item()])


@pytest.mark.parametrize("time", [1.0, 0.7318])
def test_branches_that_are_undefined_past_their_edge(time):
    c = leaf(time)
    x = end(lambda t, x: 1 + (c - t) ** 2.5 if t < c else (t - c) ** 2.5, 1.0, 2)
    exact = 1 + c + (c**3.5 + (2 - c) ** 3.5) / 3.5
    assert (x.item(), *slopes(x, c)) == approx((exact.item(), *slopes(exact, c)), rel=1e-4)


def test_a_branch_that_raises_past_its_edge():
    u = nk.Series([0, 1.3], [1.0, 1.0])
    assert end(lambda t, x: u(t) if t < 1.3 else 0 * x, 0.0, 20).item() == approx(1.3)


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "dt": 0.1}], ids=str)
def test_a_relay_whose_delay_is_shorter_than_a_step(options):
    x0, tau = leaf(0.3), leaf(0.03)
    x = end(lambda t, x, y: -y.sign(), x0, 1.03, tau, **options)
    assert (x.item(), *slopes(x, x0, tau)) == approx((-0.01, 1, 24))


def test_dry_friction():
    """Each half swing is about a centre that friction has shifted, and loses 0.1 / k."""
    k = leaf(1.0)
    x = end(lambda t, x: torch.stack([x[1], -k * x[0] - 0.05 * x[1].sign()]), [1.0, 0.0], 7)[0]
    exact = 0.05 / k + (1 - 0.25 / k) * (7 * k.sqrt()).cos()
    assert (x.item(), *slopes(x, k)) == approx((exact.item(), *slopes(exact, k)), rel=1e-5)


def test_adaptive_steps_cannot_slide_along_a_jump():
    with pytest.raises(nk.SolveError, match="back and forth"):
        end(lambda t, x: 0.3 - x.sign(), 0.5, 2, max_steps=100)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@STEPPING
def test_a_jump_in_torchscript_has_no_gradient(stepping):
    whole = torch.jit.trace(lambda t, x, y: -x - y.sign(), (torch.ones(()),) * 3)
    sign = torch.jit.trace(lambda y: y.sign(), torch.ones(()))
    for field in (whole, lambda t, x, y: -x - sign(y)):
        with pytest.raises(nk.SolveError, match="TorchScript"):
            end(field, 0.5, 2, leaf(1.0), **stepping).backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_passes_through_torchscript_is_still_followed():
    module = torch.jit.script(nn.Identity())
    x0, tau, c = leaves = leaf(0.5), leaf(1.0), leaf(0.1)
    x = end(lambda t, x, y: -x - module(y - c).sign(), x0, 2, tau)
    assert slopes(x, *leaves) == approx(slopes(relay(x0, tau, c), *leaves), rel=1e-5)
    pulse = torch.jit.trace(lambda t: (-(((t - 731.3) / 2) ** 2)).exp(), torch.ones(()))
    assert end(lambda t, x: pulse(t), 1.0, 5000).item() == approx(1 + 2 * math.sqrt(math.pi))


def test_a_glimpse_of_a_pulse_behind_float_makes_the_samples_closer(monkeypatch):
    monkeypatch.setattr(pulses, "SAMPLES", 100)  # which are then twice a pulse's length apart
    x = end(lambda t, x: 0 * x + (5 < float(t) % 12.3 < 5.5), 1.0, 100, rtol=1e-5)
    assert x.item() == approx(1 + 8 * 0.5, rel=1e-2)


def test_pulses_that_samples_cannot_resolve_are_refused(monkeypatch):
    monkeypatch.setattr(pulses, "MOST_SAMPLES", pulses.SAMPLES)
    with pytest.raises(nk.SolveError, match=r"too brief.*Keep t a tensor"):
        end(lambda t, x: 0 * x + (5 < float(t) % 20.37 < 5.4), 1.0, 1000)


HAND_WRITTEN = {
    "where": (lambda h: torch.where(h > 0, h, 0), torch.relu),
    "mask": (lambda h: h * (h > 0), torch.relu),
    "elu": (lambda h: torch.where(h < 0, h.exp() - 1, h), nn.functional.elu),
}


@DTYPE
@pytest.mark.parametrize("name", HAND_WRITTEN)
def test_a_continuous_where_takes_the_same_steps_as_the_built_in(name, dtype):
    first, last = nn.Linear(4, 32, dtype=dtype), nn.Linear(32, 2, dtype=dtype)
    history = torch.randn(256, 2, dtype=dtype)
    results = []
    for activation in HAND_WRITTEN[name]:
        calls = []

        def field(t, x, y, activation=activation, calls=calls):
            calls.append(t)
            return last(activation(first(torch.cat([x, y], -1))))

        solution = nk.solve(nk.DDE(field, 0.7), history, [0, 5], **RK4)
        (gradient,) = torch.autograd.grad(solution.x[-1].square().mean(), first.weight)
        results.append((solution.steps, len(calls), gradient))
    (steps, calls, gradient), (usual_steps, usual_calls, expected) = results
    assert steps == usual_steps and calls < 1.4 * usual_calls
    assert torch.allclose(gradient, expected, atol=1e-4)


def test_a_straight_through_estimate_keeps_the_gradient_that_it_asks_for():
    x0 = leaf(0.2)
    x = end(lambda t, x: 1 + x + (x.floor() - x).detach(), x0, 1)
    assert (x.item(), *slopes(x, x0)) == approx((1.4, math.e), rel=1e-5)


UNLOCATED = {
    "back and forth": (lambda t, x, y: 0.3 - x.sign(), RK4),
    "left PyTorch": (lambda t, x, y: -x - np.sign(y.item()), {}),
    "argmax": (lambda t, x, y: -x - torch.stack([-y, y]).argmax(), RK4),
    "breakpoints=False": (lambda t, x, y: -x - y.sign(), {**RK4, "breakpoints": False}),
    "random": (lambda t, x, y: -x - y.sign() + 0.01 * torch.randn_like(x), RK4),
}


@pytest.mark.parametrize("cause", UNLOCATED)
def test_a_jump_that_cannot_be_located_solves_but_has_no_gradient(cause, gradient):
    field, options = UNLOCATED[cause]
    x = end(field, 0.5, 2, leaf(1.0), gradient=gradient, **options)
    assert x.isfinite()
    with pytest.raises(nk.SolveError, match=cause):
        x.backward()


def ramp(gate, c):
    """u = t, and z gathers gate(u(t - tau), c)."""
    return lambda t, x, y: torch.stack([torch.ones_like(x[0]), gate(y[0], c).to(x)])


@pytest.mark.parametrize("centre", [1.0, 0.43])
def test_a_narrow_window_behind_a_corner(centre, gradient):
    tau, c = leaf(0.7), leaf(0.005)
    field = ramp(lambda y, c: (y - centre).abs() < c, c)
    z = end(field, [0.0, 0.0], 3, tau, gradient=gradient)[1]
    assert (z.item(), *slopes(z, tau, c)) == approx((0.01, 0, 2), abs=1e-7)


CORNERS = {
    "clamp": lambda g: g.clamp(0, 1),
    "clamp from below": lambda g: g.clamp(min=0),
    "clamp from above": lambda g: g.clamp(max=0),
    "relu": torch.relu,
    "relu6": lambda g: nn.functional.relu6(6 * g),
    "leaky_relu": nn.functional.leaky_relu,
    "hardtanh": nn.functional.hardtanh,
    "abs": torch.abs,
    "maximum": lambda g: g.maximum(torch.zeros_like(g)),
    "minimum": lambda g: g.minimum(torch.zeros_like(g)),
    "fmax": lambda g: g.fmax(torch.zeros_like(g)),
    "fmin": lambda g: g.fmin(torch.zeros_like(g)),
}


@pytest.mark.parametrize("time", [0.0, 2.0], ids=["at the start", "on a breakpoint"])
@pytest.mark.parametrize("way", [1, -1], ids=["rising", "falling"])
@pytest.mark.parametrize("name", CORNERS)
def test_a_stage_that_lies_exactly_on_a_corner(name, way, time):
    """x is the integral of f(t - on), so its slope in `on` is the fall of f over the span."""
    on = leaf(time)

    def field(t, x, y):
        return CORNERS[name](way * (t - on))

    fall = field(0.0, None, None) - field(3.5, None, None)
    assert slopes(end(field, 1.0, 3.5, 1.0), on) == approx([fall.item()], abs=1e-10)


@pytest.mark.parametrize("name", CORNERS)
def test_an_argument_that_rests_on_a_corner_has_the_slope_that_autograd_gives(name):
    k = leaf(0.0)
    (slope,) = slopes(CORNERS[name](k), k)
    assert slopes(end(lambda t, x: CORNERS[name](k * t), 1.0, 2), k) == approx([2 * slope])


def test_a_ramp_that_begins_and_ends_on_breakpoints():
    on, k = leaf(2.0), leaf(1.3)
    t = torch.linspace(0, 8.3, 12, dtype=F64)

    def response(since):
        """That of x' = relu(since) - 0.6 y, by the method of steps."""
        terms = (
            (-0.6) ** j * (since - j).relu() ** (j + 2) / math.factorial(j + 2) for j in range(8)
        )
        return sum(terms)

    model = nk.DDE(lambda t, x, y: k * torch.clamp(t - on, 0, 1) - 0.6 * y, 1.0)
    exact = k * (response(t - on) - response(t - on - 1))
    assert slopes(nk.solve(model, 0.0, t).x, on, k) == approx(slopes(exact, on, k), rel=1e-6)


UNIT_STEPS = {
    "relu": lambda y, c: (y - c).relu() > 0,
    "clamp": lambda y, c: (y - c).clamp(min=0).sign(),
    "falling clamp": lambda y, c: 1 - (c - y).clamp(min=0).sign(),
    "maximum": lambda y, c: torch.maximum(y, c) == y,
    "quotient": lambda y, c: (1 + (y - c) / (y - c).abs()) / 2,
    "scaled quotient": lambda y, c: 0.5 - 0.5 * -(y - c) / (y - c).abs(),
    "inverted quotient": lambda y, c: 0.5 + (y - c).abs() / (2 * (y - c)),
    "sqrt": lambda y, c: (1 + (y - c) / ((y - c) ** 2).sqrt()) / 2,
    "rsqrt": lambda y, c: (1 + (y - c) * torch.rsqrt((y - c) * (y - c))) / 2,
    "learned edge": lambda y, c: torch.bucketize(y, torch.stack([c - 9, c, c + 9])) - 1,
}


@STEPPING
@pytest.mark.parametrize("name", UNIT_STEPS)
def test_a_step_behind_a_corner_or_at_a_learned_edge(name, stepping):
    tau, c = leaf(0.7), leaf(0.43)
    z = end(ramp(UNIT_STEPS[name], c), [0.0, 0.0], 3, tau, **stepping)[1]
    assert (z.item(), *slopes(z, tau, c)) == approx((1.87, -1, -1))


@STEPPING
@pytest.mark.parametrize(("delay", "edge"), [(0.5, 1.0), (0.7, 0.7)])
@pytest.mark.parametrize("name", ["relu", "clamp", "falling clamp", "sign"])
def test_a_step_that_falls_on_a_breakpoint_counts_once(name, delay, edge, stepping):
    steps = UNIT_STEPS | {"sign": lambda y, c: (1 + (y - c).sign()) / 2}
    tau, c = leaf(delay), leaf(edge)
    z = end(ramp(steps[name], c), [0.0, 0.0], 3, tau, **stepping)[1]
    assert (z.item(), *slopes(z, tau, c)) == approx((3 - delay - edge, -1, -1))


UNSEEN = {
    "quotient": lambda y, c: (y - c).sin() * ((y - c) ** 2).rsqrt(),
    "norm": lambda y, c: (y - c) / (y - c).norm(),
    "bool": lambda y, c: (y - c).relu().bool(),
    "atan2": lambda y, c: torch.atan2(y - c, -torch.ones_like(y)),
}


@STEPPING
@pytest.mark.parametrize("cause", UNSEEN)
def test_a_jump_that_no_comparison_shows_has_no_gradient(cause, stepping):
    z = end(ramp(UNSEEN[cause], leaf(0.43)), [0.0, 0.0], 3, leaf(0.7), **stepping)[1]
    with pytest.raises(nk.SolveError, match=cause):
        z.backward()


def test_a_steep_but_smooth_step_keeps_its_gradient(each_backend):
    tau, c = leaf(0.7), leaf(0.43)
    z = end(ramp(lambda y, c: (1e3 * (y - c)).tanh(), c), [0.0, 0.0], 3, tau)[1]
    assert slopes(z, tau, c) == approx([-2, -2], rel=1e-3)


@pytest.mark.parametrize("compare", [torch.gt, torch.ge])
@pytest.mark.parametrize("times", [(0.5, 0.5), (0.7, 0.43)], ids=str)
def test_continuing_exactly_at_a_jump(compare, times, gradient):
    tau, c = map(leaf, times)
    model = nk.DDE(ramp(compare, c), tau)
    first = nk.solve(model, [0.0, 0.0], [0, sum(times)], gradient=gradient)
    z = nk.solve(model, first, [sum(times), 3], gradient=gradient).x[-1, 1]
    assert (z.item(), *slopes(z, tau, c)) == approx((3 - sum(times), -1, -1))


SCHEDULES = {  # each has the period 3, and these values in its thirds
    "a comparison": (lambda u: 1.0 * (u % 3 < 1), [1, 0, 0]),
    "a floor": (lambda u: (u % 3).floor(), [0, 1, 2]),
    "a table": (lambda u: torch.tensor([5.0, 1.0, 2.0])[(u % 3).long()], [5, 1, 2]),
    "two wraps": (lambda u: 1.0 * (u % 6 % 3 >= 1), [0, 1, 1]),
}


@pytest.mark.parametrize("cuts", [(), (3, 4, 6)], ids=["in one call", "continued"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_wrap_that_throws_a_second_switch(name, cuts, gradient):
    schedule, values = SCHEDULES[name]
    delay = leaf(0.0)
    model = nk.DDE(lambda t, x: schedule(t - delay) + 0 * x, ())
    solution = [0.0]
    for span in itertools.pairwise([0.5, *cuts, 7.5]):
        solution = nk.solve(model, solution, span, gradient=gradient)
    z = solution.x[-1]
    total = 2 * sum(values) + (values[0] + values[1]) / 2
    assert (z.item(), *slopes(z, delay)) == approx((total, values[0] - values[1]))


@pytest.mark.parametrize("stepping", [{}, {**RK4, "dt": 0.25}], ids=["adaptive", "on the wraps"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_in_a_phase_that_is_a_state(name, stepping):
    schedule, values = SCHEDULES[name]
    delay = leaf(0.0)

    def field(t, x):
        return torch.stack([schedule(x[1] - delay) + 0 * x[0], torch.ones_like(x[1])])

    z = end(field, [0.0, 0.5], 7, **stepping)[0]
    total = 2 * sum(values) + (values[0] + values[1]) / 2
    assert (z.item(), *slopes(z, delay)) == approx((total, values[0] - values[1]))


@pytest.mark.parametrize("further", [0, 1], ids=["from its end", "from within"])
@pytest.mark.parametrize("nudge", [-1e-11, -3e-13, -1e-16, 1e-16, 3e-13, 1e-11])
def test_continuing_within_rounding_of_a_jump(nudge, further):
    tau, c = leaf(0.5), leaf(0.5)
    model = nk.DDE(ramp(torch.ge, c), tau)
    first = nk.solve(model, [0.0, 0.0], [0, 1 + nudge + further])
    z = nk.solve(model, first, [1 + nudge, 3]).x[-1, 1]
    assert (z.item(), *slopes(z, tau, c)) == approx((2, -1, -1))


@DTYPE
def test_friction_as_a_quotient(dtype):
    """x falls at the rate 1 + mu until it passes 0, and then at the rate 1 - mu."""
    x0, mu = leaves = leaf(0.7), leaf(0.3)
    x = end(lambda t, x: -1 - mu * x / abs(x), x0.to(dtype), 2)
    exact = (mu - 1) * (2 - x0 / (1 + mu))
    assert slopes(x, *leaves) == approx(slopes(exact, *leaves), rel=1e-4)


@pytest.mark.parametrize("compared", [False, True])
def test_a_narrow_window_in_time_behind_hidden_units(compared):
    """Three of the units make a triangle of height 1 and width 0.02 about t = 731.3."""
    first, last = nn.Linear(2, 32, dtype=F64), nn.Linear(32, 1, bias=False, dtype=F64)
    with torch.no_grad():
        first.weight[:3] = torch.tensor([1.0, 0.0])
        first.bias[:3] = -731.3 + torch.tensor([0.01, 0, -0.01], dtype=F64)
        last.weight.zero_()
        last.weight[0, :3] = torch.tensor([100.0, -200, 100])

    def field(t, x):
        triangle = last(first(torch.cat([t[None], x])).relu())
        return (triangle > 0.5).double() if compared else triangle

    assert end(field, [1.0], 5000).item() == approx(1.01, abs=1e-5)


@pytest.mark.parametrize("time", [1.0, 0.7318])
def test_a_root_that_falls_to_zero(time):
    p = leaf(time)
    x = end(lambda t, x: (p - t).clamp(min=0).sqrt(), 1.0, 2)
    assert slopes(x, p) == approx([math.sqrt(time)], rel=1e-4)


def test_a_number_that_leaves_pytorch_is_no_jump():
    seen, tau = [], leaf(1.0)
    x = end(lambda t, x, y: seen.append(x.item()) or -y, 1.0, 1.5, tau)
    assert slopes(x, tau) == approx([-0.5])


def dose(t):
    return (50 * (torch.cos(2 * math.pi * (t - 0.5)) - 1)).exp()


PULSE = nk.Series([0, 40, 40.1, 40.2, 1000], [0, 0, 10, 0, 0])
FORCINGS = {
    "an hour a day": (
        lambda t: torch.sin(2 * math.pi * t) > 0.99,
        9,
        9 * math.acos(0.99) / math.pi,
    ),
    "a smooth daily dose": (dose, 5, 5 * ive(0, 50)),
    "a sharp power": (
        lambda t: torch.cos(t) ** 400,
        3 * math.pi,
        3 * math.pi * math.comb(400, 200) / 2**400,
    ),
    "a narrow pulse": (
        lambda t: torch.exp(-(((t - 731.3) / 0.01) ** 2)),
        5000,
        0.01 * math.sqrt(math.pi),
    ),
    "a Lorentzian": (lambda t: 1 / (1 + ((t - 700) / 1e-3) ** 2), 5000, 1e-3 * math.pi),
    "two soft edges": (lambda t: (99 * (t - 700)).sigmoid() * (99 * (701 - t)).sigmoid(), 5000, 1),
    "a triangle": (lambda t: (1 - (t - 23.2).abs() / 0.1).relu(), 5000, 0.1),
    "a window": (lambda t: (t - 123.4) ** 2 < 0.01, 5000, 0.2),
    "a window by abs": (lambda t: abs(t - 123.4) < 0.1, 5000, 0.2),
    "an if": (lambda t: 1.0 if 700 < t < 700.01 else 0.0, 5000, 0.01),
    "a remainder": (lambda t: t % 24 < 1, 240, 10),
    "a Series": (PULSE, 1000, 1),
    "a pulse outside PyTorch": (
        lambda t: math.exp(-(((t - 731.3) / 2) ** 2)),
        5000,
        2 * math.sqrt(math.pi),
    ),
}


@DTYPE
@pytest.mark.parametrize("name", FORCINGS)
def test_forcing_is_seen_whatever_the_span(name, dtype, each_backend):
    forcing, span, area = FORCINGS[name]
    start = 0.0 if dtype is F32 else area  # a rise from 1e-300 takes many steps
    x = end(lambda t, x: forcing(t) + 0 * x, torch.tensor([start], dtype=dtype), span)
    assert x.item() - start == approx(area, rel=1e-3 if dtype is F32 else 1e-5)


@pytest.mark.parametrize("cos", [torch.cos, math.cos])
def test_steps_do_not_keep_time_with_a_period(cos, each_backend):
    x = end(lambda t, x: 1 - cos(2 * math.pi * t) + 0 * x, torch.ones(1), 200)
    assert x.item() == approx(201, rel=1e-3)


def test_a_field_that_reads_another_solution():
    u = nk.solve(nk.DDE(lambda t, x: -x), 1.0, [0, 2])

    def field(t, x):
        return torch.stack([u(t.clamp(max=2)), (u(t / 2) + 0.1) - 0.1 - u(t / 2)])

    solution = nk.solve(nk.DDE(field), [0.0, 0.0], [0, 3])
    assert solution.x[-1].tolist() == approx([1, 0], abs=1e-6)


def test_each_member_has_its_own_pulse(each_backend):
    centres = torch.tensor(np.random.default_rng(0).uniform(10, 990, 4))
    x = end(lambda t, x: (-(((t - centres) / 0.1) ** 2)).exp(), torch.ones(4), 1000)
    assert x.tolist() == approx([1 + 0.1 * math.sqrt(math.pi)] * 4, rel=1e-4)


def test_a_series_follows_a_change_of_its_values():
    u = nk.Series([0, 1], torch.tensor([1.0, 1.0]))
    assert u(0.5) == 1
    u.values[1] = 3
    assert u(0.5) == 2


def test_a_series_that_ends_too_soon():
    u = nk.Series([0, 1], [1.0, 2.0])
    with pytest.raises(ValueError, match="ends at t = 1"):
        end(lambda t, x: u(t) - x, 0.0, 2)


def test_a_root_of_the_state_that_reaches_zero():
    p = leaf(0.83)

    def field(t, x, y):
        g = p - x[0]
        return torch.stack([torch.ones_like(g), torch.maximum(g, 0 * g).sqrt()])

    nk.solve(nk.DDE(field, 1.0), [0.0, 0.0], [0, 2]).x[-1, 1].backward()
    assert p.grad.item() == approx(0.83**0.5, abs=1e-4)


def test_a_fixed_step_that_lands_on_the_zero_of_a_root():
    p = leaf(1.0)
    model = nk.DDE(lambda t, x, y: (p - t).clamp(min=0).sqrt() + 0 * x, 1.0)
    nk.solve(model, 0.0, [0, 2], method="rk4", dt=0.01).x[-1].backward()
    assert p.grad.item() == approx(1, abs=0.05)  # the error is of the order of √dt


def test_a_window_in_the_state_behind_a_wide_hidden_layer():
    slopes = torch.zeros(64, dtype=torch.float64)
    slopes[:3] = 100
    centres = 36.99 + 0.01 * torch.arange(64, dtype=torch.float64)

    def field(t, x, y):
        h = (slopes * (x[0] - centres)).relu()
        return torch.stack([torch.ones_like(x[0]), (h[0] - 2 * h[1] + h[2] > 0.5).double()])

    assert nk.solve(nk.DDE(field, 1.0), [0.0, 0.0], [0, 100]).x[-1, 1].item() == approx(0.01)


@pytest.mark.parametrize("exp", [math.exp, lambda u: float(np.exp(u.numpy()))])
def test_a_brief_pulse_that_is_computed_outside_pytorch(exp):
    model = nk.DDE(lambda t, x, y: 0 * x + exp(-(((t - 37.13) / 1e-3) ** 2)), 1.0)
    x = nk.solve(model, 0.0, [0, 100]).x[-1].item()
    assert x == approx(1e-3 * math.sqrt(math.pi), rel=1e-5)
