"""Every kind of history, and the gradients that reach it."""

import math

import numpy as np
import pandas as pd
import pytest
import sympy
import torch
from pytest import approx
from reference import leaf, linear
from scipy.integrate import quad
from scipy.interpolate import CubicSpline

import nddekit as nk
from nddekit.models.pieces import Past
from nddekit.solver.simulator import Simulator


@pytest.fixture(params=["taped", "scanned"])
def either_way(request, monkeypatch):
    if request.param == "scanned":
        monkeypatch.setattr("nddekit.solver.history.fingerprint", lambda function: None)


@pytest.mark.parametrize("samples", [2, 3, 4, 9, 120])
def test_a_cubic_series_is_the_not_a_knot_spline(samples):
    rng = np.random.default_rng(samples)
    times, values = np.cumsum(rng.uniform(0.2, 1, samples)), rng.normal(size=(samples, 2))
    s = np.linspace(times[0], times[-1], 50)
    assert nk.Series(times, values, "cubic")(s).numpy() == approx(CubicSpline(times, values)(s))
    assert torch.autograd.gradcheck(lambda y: nk.Series(times, y, "cubic")(s), leaf(values))
    for t0 in times[-1], s[30]:
        start = nk.Series(times, values, "cubic").frozen().past(t0, 1.0).start
        assert start == approx(CubicSpline(times, values)(t0))


def test_a_series_holds_its_first_value_and_ends():
    series = nk.Series([0, 1, 2], [5, 7, 9], "previous")
    assert series([-3, 0, 0.99, 1, 2]).tolist() == [5, 5, 5, 7, 9]
    with pytest.raises(ValueError, match="ends at t = 2"):
        series(2.1)
    with pytest.raises(ValueError, match="ends at t = 2"):
        nk.solve(linear(), series, [3, 4])


def test_a_series_as_history(basic, gradient):
    # x(1) = φ(0) - ∫ φ over [-1, 0], which for straight lines is the trapezoidal rule.
    values = leaf([3.0, 1.0, 2.0, 2.0, 8.0])
    history = nk.Series([-2, -1, -0.4, 0, 1], values)
    x = nk.solve(basic(), history, [0, 1], gradient=gradient).x[-1].sum()
    x.backward()
    assert x.item() == approx(0.3)
    assert values.grad.tolist() == approx([0, -0.3, -0.5, 0.8, 0], abs=1e-12)


def test_a_history_whose_derivative_is_rougher_than_itself(basic, either_way):
    b = leaf(0.0)
    nk.solve(basic(), lambda s: 1 + b * torch.sin(60 * s), [0, 2]).x[-1].sum().backward()
    assert b.grad.item() == approx(1 / 60 - math.sin(60) / 3600, abs=1e-6)


def test_fixed_steps_leave_the_samples_of_a_history_behind(basic):
    s = np.linspace(-np.pi / 2, 0, 101)
    history = nk.Series(s, np.sin(s)[:, None], "cubic")
    solution = nk.solve(basic(tau=np.pi / 2), history, [0, 50], method="rk4", dt=0.2)
    assert solution.x[-1].item() == approx(np.sin(50), abs=1e-4)
    assert solution.steps < 2 * 50 / 0.2


def test_a_float32_module_serves_as_history(basic):
    history = torch.nn.Sequential(torch.nn.Unflatten(0, (-1, 1)), torch.nn.Linear(1, 1))
    nk.solve(basic(), history, [0, 1]).x[-1].backward()  # x(1) = b - (b - w / 2)
    assert [p.grad.item() for p in history.parameters()] == approx([0.5, 0], abs=1e-4)


def test_a_history_with_a_corner(basic, either_way):
    tau = leaf(1.0)
    x = nk.solve(basic(tau=tau), lambda s: (s + 0.3).abs(), [0, 0.9]).x[-1].sum()
    x.backward()
    assert x.item() == approx(0.3 - 0.245 - 0.02, abs=1e-5)
    assert tau.grad.item() == approx(-0.5, abs=1e-4)


def test_a_float32_network_as_history(basic):
    net = torch.nn.Linear(1, 1)
    x = nk.solve(basic(), lambda s: net(s.float()[:, None]).double(), [0, 1]).x[-1].sum()
    x.backward()
    assert [x.item(), net.weight.grad.item()] == approx([net.weight.item() / 2, 0.5], abs=1e-5)


@pytest.mark.parametrize("split", [0.0, 0.4, 1.3, 2.5])
def test_continuing_an_earlier_solution(basic, split):
    leaves = a, tau, c = leaf(1.2), leaf(0.9), leaf(0.5)
    whole = nk.solve(basic(a, tau), c, [0, 4], x0=1.0).x[-1].sum()
    first = nk.solve(basic(a, tau), c, [0, 2.5], x0=1.0)
    rest = nk.solve(basic(a, tau), first, [split, 4]).x[-1].sum()
    assert rest.item() == approx(whole.item(), abs=1e-6)
    expected = torch.stack(torch.autograd.grad(whole, leaves))
    assert torch.stack(torch.autograd.grad(rest, leaves)).tolist() == approx(expected, abs=1e-4)


def test_continuing_a_batch():
    model = nk.systems.logistic(tau=[0.7, 1.3])
    rest = nk.solve(model, nk.solve(model, 2.0, [0, 3]), [3, 6]).x[-1]
    assert torch.allclose(rest, nk.solve(model, 2.0, [0, 6]).x[-1], atol=1e-5)


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (lambda s: "one", "real numbers"),
        (lambda s: (s + 0.5).sqrt(), "NaN or infinite between t = -1 and -0.5"),
        (lambda s: torch.rand(len(s)), "too rough"),
        (lambda s: (-0.5 - s).sqrt(), "NaN"),
        (lambda s: np.exp(1j * s), "is complex"),
        (math.nan, "NaN"),
        ("one", "real numbers"),
    ],
)
def test_bad_histories(basic, history, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nk.solve(basic(), history, [0, 1])


@pytest.mark.parametrize(
    "history",
    [
        lambda s: math.cos(s),
        lambda s: np.cos(s),
        lambda s: [math.cos(s)],
        lambda s: np.array([np.cos(s)]),
        lambda s: torch.stack([torch.cos(s)]),
        lambda s: math.cos(s) if s < 1 else 0,
    ],
)
def test_a_history_may_be_any_function_of_one_time(basic, history, either_way):
    assert nk.solve(basic(), history, [0, 1]).x[-1].item() == approx(1 - math.sin(1))


def test_a_constant_function_as_history(basic):
    assert nk.solve(basic(), lambda t: 1, [0, 1.5]).x[-1].item() == approx(-0.375)


@pytest.mark.parametrize("log", [torch.log, np.log, math.log])
def test_a_history_is_needed_only_where_a_varying_delay_reads_it(log):
    model = nk.equation(lambda t, x: 1 - x(sympy.exp(1 - 1 / t)))()
    assert nk.solve(model, log, [0.1, 10]).x[-1].item() == approx(math.log(10), rel=1e-5)


def test_a_delay_that_reaches_further_and_further_back():
    model = nk.equation(lambda t, x: x(-t))()  # the history ends just beyond the last time read
    x = nk.solve(model, lambda s: (s + 3.01).sqrt(), [0, 3]).x[-1].item()
    assert x == approx(3.01**0.5 + (3.01**1.5 - 0.01**1.5) / 1.5, rel=1e-6)


def test_a_history_may_be_undefined_between_the_stretches_that_are_read(basic):
    c = leaf(1.0)
    x = nk.solve(basic(tau=10.0), lambda s: c * (s + 5).square().sub(1).sqrt(), [0, 1]).x[-1].sum()
    exact = math.sqrt(24) - quad(lambda s: math.sqrt(s * s - 1), 4, 5)[0]
    assert [x.item(), torch.autograd.grad(x, c)[0].item()] == approx([exact, exact])


def test_each_state_has_its_own_domain():
    model = nk.equation(lambda t, x, y, tau=5.0: (x(t - 1), y(t - tau)))()
    x = nk.solve(model, lambda s: torch.stack([(s + 1).sqrt(), s], -1), [0, 1]).x[-1]
    x.sum().backward()
    assert [*x.tolist(), model.tau.grad.item()] == approx([5 / 3, -4.5, -1])


@pytest.mark.parametrize("c, w", [(-0.3, 1e-6), (-0.7123, 1e-8)])
def test_a_spike_far_narrower_than_the_scan(basic, c, w, either_way):
    spikes = [
        lambda s: ((s > c) & (s < c + w)).double() / w,
        lambda s: np.where(abs(s - c) < w / 2, 1 / w, 0),
        lambda s: np.exp(-((s - c) ** 2) / w**2) / (w * math.sqrt(math.pi)),
        lambda s: 0 if s < -0.9 else 0 if s < c else 1 / w if s < c + w else 0,
        lambda s: max(0, 1 - math.fabs((s - c) / w)) / w,
    ]
    for spike in spikes:
        assert nk.solve(basic(), spike, [0, 1]).x[-1].item() == approx(-1, abs=1e-11 / w + 1e-5)


@pytest.mark.parametrize(
    "days, pulses, area",
    [
        (365, lambda s: 1.0 * (s % 24 < 1), 1),
        (30, lambda s: 1.0 * ((s - 7) % 24 < 1 / 3600), 1 / 3600),
        (64, lambda s: 1.0 * (np.mod(s, 24) < 1 / 12), 1 / 12),
        (
            30,
            lambda s: float(math.sin(s * math.pi / 12) > 0.9999),
            math.acos(0.9999) * 24 / math.pi,
        ),
    ],
)
def test_a_brief_pulse_on_every_day_of_a_history(days, pulses, area, either_way):
    model = nk.systems.decay(a=0.0, b=1.0, tau=24.0 * days)
    x = nk.solve(model, pulses, [0, 24 * days], x0=0.0).x[-1]
    assert x.item() == approx(days * area, rel=2e-5)


def test_labels_that_name_the_states_are_matched():
    model = nk.systems.planar_tanh()
    table = pd.DataFrame({"y": [2.0, 2.0], "x": [1.0, 1.0]})
    expected = nk.solve(model, [1.0, 2.0], [0, 1]).x
    for history in table.iloc[0], nk.Series([-9, 0], table):
        assert torch.allclose(nk.solve(model, history, [0, 1]).x, expected)
    assert nk.solve(model, 0.0, [0, 1], x0=table.iloc[0]).x[0].tolist() == [1, 2]


def test_narrow_number_types_do_no_harm():
    model = nk.systems.decay(a=0.0, b=-1.0, tau=1.0)
    integers_first = np.vectorize(lambda s: 0 if s < -0.5 else s + 0.5)
    x = nk.solve(model, integers_first, torch.arange(2).bfloat16()).x
    assert x[-1].item() == approx(0.375, abs=1e-5)
    x = nk.solve(model, nk.Series([-1, 0.1], [1, 1]), torch.tensor([0.1, 0.6])).x
    assert x[-1].item() == approx(0.5)


@pytest.mark.parametrize("as_field", [False, True])
def test_a_root_of_a_state_that_starts_from_rest(as_field):
    # x = q t, so the second state's rate is (q (t - τ))ⁿ from t = τ on.
    model = nk.equation(lambda t, x, y, q=2.0, n=0.6, tau=1.0: (q, x(t - tau) ** n))()
    field = nk.DDE(lambda t, x, y: torch.stack([model.q, y[0] ** model.n]), model.tau)
    nk.solve(field if as_field else model, [0.0, 0.0], [0, 2]).x[-1, 1].backward()
    by_n = 2**0.6 / 1.6 * (math.log(2) - 1 / 1.6)
    expected = [0.6 * 2**-0.4 / 1.6, by_n, -(2**0.6)]
    assert [p.grad.item() for p in model.parameters()] == approx(expected, rel=1e-4)


def test_rounding_does_not_take_a_root_from_rest_below_zero():
    tau = np.random.default_rng(0).uniform(0.5, 2, 20)
    model = nk.equation(lambda t, x, y, tau=1.0: (1, x(t - tau) ** 0.5))(tau=tau)
    y = nk.solve(model, 0.0, [0.37, 3.37]).x[-1, :, 1]
    y.sum().backward()
    assert y.detach().numpy() == approx((3 - tau) ** 1.5 / 1.5, rel=1e-5)
    assert model.tau.grad.numpy() == approx(-((3 - tau) ** 0.5), rel=1e-4)


def test_the_sensitivities_of_a_root_from_rest_are_finite():
    equation = nk.equation(lambda t, x, y, n=0.4, tau=1.0: (1 - x(t), x(t - tau) ** n))
    tau = np.random.default_rng(0).uniform(0.5, 2, 40)
    rest = Past.constant(np.zeros((2, 2)), 0.0)
    x = Simulator(equation, [0, 8]).tangents(np.c_[0.4 + 0 * tau, tau], rest, [[0, 1]])
    assert x[:, 1, 1, 1] == approx(-((1 - np.exp(tau - 8)) ** 0.4), rel=1e-4)


def test_a_root_that_reaches_zero_in_a_history(basic):
    p = leaf(-0.5)
    nk.solve(basic(), lambda s: (p - s).clamp(min=0).sqrt(), [0, 1]).x[-1].backward()
    assert p.grad.item() == approx(-math.sqrt(0.5), abs=1e-4)


def test_a_function_that_gives_one_number_serves_every_state():
    model = nk.systems.planar_tanh()
    each = nk.solve(model, lambda s: [math.cos(s)] * 2, [0, 3]).x
    assert torch.allclose(nk.solve(model, np.cos, [0, 3]).x, each)


@pytest.mark.parametrize("steps", [{}, {"method": "rk4", "dt": 0.07}])
@pytest.mark.parametrize(
    "step",
    [lambda g: (g > 0).double(), lambda g: 1.0 if g > 0 else 0.0, lambda g: g.relu().sign()],
)
def test_a_jump_that_moves_with_a_parameter(basic, step, steps):
    # By the method of steps, a jump from 0 to h at T gives x(2) = h (T + T² / 2).
    when, height = leaf(-0.3), leaf(2.0)
    x = nk.solve(basic(), lambda s: height * step(s - when), [0, 2], **steps).x[-1].sum()
    x.backward()
    assert [x.item(), when.grad.item(), height.grad.item()] == approx([-0.51, 1.4, -0.255])


def test_moving_jumps_in_a_batch_of_a_nonlinear_equation():
    # Until t = 1, log x grows at the rate 1 - y, which is 1 + 3 before T and -1 after it.
    when = leaf([[-0.3], [-0.6]])
    model = nk.systems.logistic(r=1.0, a=1.0, tau=1.0)
    x = nk.solve(model, lambda s: torch.where(s[:, None, None] > when, 2.0, -3.0), [0, 1]).x
    x[-1].log().sum().backward()
    assert when.grad.flatten().tolist() == approx([5, 5], rel=1e-5)


@pytest.mark.parametrize(
    "times, options",
    [
        ([-0.3, -0.3], {}),
        ([-0.3], {"gradient": "backprop"}),
        ([-0.3], {"breakpoints": False, "method": "rk4", "dt": 0.1}),
    ],
)
def test_a_moving_jump_refuses_a_gradient_that_would_lack_its_part(basic, times, options):
    when = leaf(times)
    x = nk.solve(basic(), lambda s: (s[:, None] > when).double().sum(1), [0, 1], **options).x
    with pytest.raises(NotImplementedError, match=r"jumps near t = -0\.3"):
        x[-1].backward()


def test_a_complex_field_is_refused():
    with pytest.raises(TypeError, match="is complex"):
        nk.solve(nk.DDE(lambda t, x, y: 1j * y, 1.0), 1.0, [0, 1])


LEVEL = 1.0


def test_a_function_that_is_met_again_is_read_afresh_if_anything_changed(monkeypatch, tmp_path):
    """x' = -x(t - τ) gives x(τ) = (1 - τ) c, for a history that is the constant c."""
    number = 1.0
    row = [1.0]
    array = np.ones(1)
    tensor = torch.ones(1, dtype=torch.float64)
    table = {"c": 1.0}
    file = str(tmp_path / "c.txt")
    np.savetxt(file, [1.0])

    def inner(s):
        return number + 0 * s

    histories = [
        lambda s: LEVEL + 0 * s,
        lambda s: number + 0 * s,
        lambda s: 1 * inner(s),
        lambda s: row[0] + 0 * s,
        lambda s: array[0] + 0 * s,
        lambda s: tensor[0] + 0 * s,
        lambda s: table["c"] + 0 * s,
        lambda s: np.loadtxt(file) * np.ones_like(s),
    ]

    def ends(tau):
        return [nk.solve(linear(a=1.0, tau=tau), h, [0, tau]).x[-1].item() for h in histories]

    assert ends(0.5) == ends(0.5) == pytest.approx([0.5] * len(histories))
    assert ends(0.75) == pytest.approx([0.25] * len(histories))
    monkeypatch.setitem(globals(), "LEVEL", 3.0)
    number = row[0] = array[0] = tensor[0] = table["c"] = 3.0
    np.savetxt(file, [3.0])
    assert ends(0.5) == pytest.approx([1.5] * len(histories))

    tensor.requires_grad_()
    nk.solve(linear(a=1.0, tau=0.5), histories[5], [0, 0.5]).x[-1].backward()
    assert tensor.grad.item() == pytest.approx(0.5)


BUFFER = np.zeros(1)
CENTRE = np.array([-0.45])


def filling(s):
    BUFFER[0] = math.cos(s)
    return BUFFER


def rebinding(s):
    u = s
    u += 1
    return s * u


@pytest.mark.parametrize(
    ("history", "area"),
    [
        (lambda s: 1 + s + np.sum(np.exp(-(((s - CENTRE) / 0.05) ** 2))), 0.5 + math.pi**0.5 / 20),
        (lambda s: 1 + s + (1 if np.any(abs(s - CENTRE) < 0.05) else 0), 0.6),
        (lambda s: torch.ones_like(s) * s.max(), -0.5),
        (lambda s: (s > -0.3) + (s > -0.6), 0.9),
        (lambda s: 1.0 * ((abs(s + 0.4) < 0.01) + (abs(s + 0.385) < 0.01)), 0.04),
        (filling, math.sin(1)),
        (rebinding, -1 / 6),
    ],
)
def test_a_function_means_what_it_gives_for_one_time(history, area):
    model = nk.systems.decay(a=0.0, b=1.0, tau=1.0)
    assert nk.solve(model, history, [0, 1], x0=0.0).x[-1].item() == approx(area)


@pytest.mark.parametrize(("dtype", "rel"), [(torch.float64, 1e-6), (torch.float32, 1e-4)])
@pytest.mark.parametrize("corner", [0.5, 0.37])
def test_the_corners_of_a_scanned_history_reach_the_gradient_of_the_delay(corner, dtype, rel):
    model = nk.systems.decay(a=0.0, b=1.0, tau=1.0)
    t = np.linspace(0, 0.9, 13)
    nk.solve(model, lambda s: (1 + torch.relu(s + corner)).to(dtype), t).x.sum().backward()
    assert model.tau.grad.item() == approx(-np.maximum(t - 1 + corner, 0).sum(), rel=rel)


def test_a_float32_bump_reaches_the_gradient_of_the_delay():
    model = nk.systems.decay(a=0.0, b=1.0, tau=1.0)
    t = np.linspace(0, 0.9, 13)
    x = nk.solve(model, lambda s: (1 + torch.exp(-(((s + 0.41) / 0.02) ** 2))).float(), t).x
    x.sum().backward()
    assert model.tau.grad.item() == approx(-np.exp(-(((t - 0.59) / 0.02) ** 2)).sum(), rel=1e-4)
