"""Doses, events and neutral terms: their edges, and what refuses them. See also test_kinds.py."""

import copy
import itertools
import math

import numpy as np
import pytest
import sympy
import torch
from pytest import approx
from reference import leaf
from scipy.integrate import quad

import nddekit as nk


@nk.equation(inputs=["dose"])
def bolus(t, C, dose, k=1.0, lag=0.0):
    return dose(t - lag) - k * C(t)


@nk.equation
def ball(t, h, v, keep=0.5):
    return v(t), -2 - (1 + keep) * v(t) * nk.crossing(-h(t))


@pytest.mark.parametrize("steps", [{}, {"method": "rk4", "dt": 0.03, "breakpoints": False}])
def test_doses_at_both_ends_count_and_an_output_there_is_after_the_jump(steps):
    doses = {"dose": nk.Impulses([2, 0, 1, 1, -1, 5], [4, 1, 1, 1, 9, 9])}
    x = nk.solve(bolus(), 0.0, [0, 1, 2], inputs=doses, **steps).x.flatten()
    assert x.tolist() == approx([1, 2 + 1 / math.e, 4 + 2 / math.e + math.exp(-2)])


def test_gradients_reach_the_amounts_in_a_batch(gradient):
    amounts = leaf([[1.0, 2.0], [3.0, 4.0]])
    model = bolus(lag=[0.25, 0.5])
    doses = {"dose": nk.Impulses([0, 1], amounts)}
    x = nk.solve(model, 0.0, [0, 2], inputs=doses, gradient=gradient).x[-1]
    x.sum().backward()
    decay = np.exp([[-1.75, -1.5], [-0.75, -0.5]])
    assert amounts.grad.numpy() == approx(decay)
    assert model.lag.grad.tolist() == approx(x.flatten().tolist())


def test_a_coefficient_that_depends_on_time_and_the_state():
    model = nk.equation(inputs=["cull"])(lambda t, x, cull, lag=1.0: 1 - t * x(t) * cull(t - lag))(
        lag=0.25
    )
    x = nk.solve(model, 1.0, [0, 2], inputs={"cull": nk.Impulses([0])}).x[-1]
    x.backward()  # x(2) = 3 - lag (1 + lag)
    assert [x.item(), model.lag.grad.item()] == approx([3 - 0.3125, -1.5])


def test_a_year_of_daily_doses_costs_the_same_each_day():
    def solved(days):
        return nk.solve(bolus(), 0.0, [0, days - 0.5], inputs={"dose": nk.Impulses(range(days))})

    year = solved(365)
    assert year.x[-1].item() == approx(math.exp(-0.5) / (1 - 1 / math.e))
    assert year.steps < 11 * solved(36).steps


def test_a_dose_can_set_off_an_event():
    @nk.equation(inputs=["dose"])
    def overflow(t, level, spilt, dose, lag=0.5):
        spill = level(t) * nk.crossing(level(t) - 1)
        return dose(t - lag) - spill, spill - spilt(t)

    model = overflow()
    solution = nk.solve(model, 0.0, [0, 3], inputs={"dose": nk.Impulses([0, 1], 0.75)})
    solution.x[-1, 1].backward()
    assert solution.events.tolist() == approx([1.5])
    assert solution.x[-1].tolist() == approx([0, 1.5 * math.exp(-1.5)])
    assert model.lag.grad.item() == approx(1.5 * math.exp(-1.5))


def test_a_ball_bounces_and_then_chatters():
    assert nk.solve(ball(), [1.0, 0.0], [0, 2.8]).events.tolist() == approx([1, 2, 2.5, 2.75])
    with pytest.raises(nk.SolveError, match=r"crossing\(-h\(t\)\) happens again and again") as end:
        nk.solve(ball(), [1.0, 0.0], [0, 4])
    assert end.value.time == approx(3, abs=1e-5)


@pytest.mark.parametrize("keep", [1e-3, 0.03, 0.99])
def test_bounces_too_slight_to_see_do_not_let_a_ball_through_the_floor(keep):
    at_rest = (1 + keep) / (1 - keep)
    with pytest.raises(nk.SolveError, match="again and again") as end:
        nk.solve(ball(keep=keep), [1.0, 0.0], [0, 2 * at_rest])
    assert end.value.time == approx(at_rest, rel=1e-4)


def test_a_thermostat_with_no_dead_band_chatters():
    @nk.equation
    def thermostat(t, T, on):
        switching = (1 - on(t)) * nk.crossing(20 - T(t)) - on(t) * nk.crossing(T(t) - 20)
        return 15 + 10 * on(t) - T(t), switching

    for start in ([18.0, 1.0], [22.0, 0.0]):
        with pytest.raises(nk.SolveError, match="again and again") as end:
            nk.solve(thermostat(), start, [0, 2])
        assert end.value.time == approx(math.log(7 / 5), abs=1e-5)


def test_too_many_doses_or_lags_are_refused():
    with pytest.raises(ValueError, match="1,000,001 impulses, and the limit is 1,000,000"):
        nk.Impulses(np.arange(1_000_001))

    def many(t, x):
        for lag in range(1002):
            x(t - lag)
        pytest.fail("the body was read to its end")

    with pytest.raises(ValueError, match="at most 1,000 delays"):
        nk.equation(many)


def test_an_array_of_events():
    clocks = nk.equation(
        lambda t, x: np.array([1, 2]) - x(t) * nk.crossing(x(t) - 1), shapes={"x": 2}
    )
    assert nk.solve(clocks(), 0.0, [0, 1.2]).x[-1].tolist() == approx([0.2, 0.4])


@pytest.mark.parametrize("split", [1.0, 1.5])
def test_continuing_across_doses(split):
    echo = nk.equation(inputs=["dose"])(lambda t, x, y, dose, k=1.0: (dose(t), k * x(t - 1.2)))()
    doses = {"dose": nk.Impulses([0.5, 1])}
    first = nk.solve(echo, 0.0, [0, split], inputs=doses)
    rest = nk.solve(echo, copy.deepcopy(first), [split, 3], inputs=doses)
    assert rest.x[-1].tolist() == approx([2, 1.3 + 0.8])
    with pytest.raises(NotImplementedError, match="whole span in one call"):
        nk.solve(echo, first, [split, 3], inputs=doses).x.sum().backward()


def test_a_neutral_term_at_a_time_that_depends_on_the_state():
    s = sympy.Symbol("s")
    model = nk.equation(lambda t, x: x(s).diff(s).subs(s, t - 1 - x(t) ** 2 / 100) * math.e)()
    exact = nk.equation(lambda t, x: np.exp(t - x(t) ** 2 / 100))()  # while it reads the history
    assert nk.solve(model, torch.exp, [0, 1]).x[-1].item() == approx(
        nk.solve(exact, 1.0, [0, 1]).x[-1].item()
    )


def test_impulses_must_enter_linearly():
    with pytest.raises(ValueError, match=r"crossing\(x\(t\)\) is an impulse"):
        nk.equation(lambda t, x: np.tanh(nk.crossing(x(t))))
    model = nk.equation(inputs=["u"])(lambda t, x, u: np.maximum(u(t - 1), 0))()
    with pytest.raises(ValueError, match=r"u\(t - 1\) is an impulse"):
        nk.solve(model, 0.0, [0, 2], inputs={"u": nk.Impulses([0])})


def test_the_present_slope_is_refused():
    with pytest.raises(ValueError, match="only slopes in the past"):
        nk.equation(lambda t, x: -x(t).diff(t) / 2)


@pytest.mark.parametrize(
    ("body", "text", "latex"),
    [
        (lambda t, x: 1 - nk.crossing(x(t) - 1), "crossing(x(t) - 1)", r"\delta_{\uparrow}"),
        (lambda t, x: x(t - 1).diff(t) ** 2, "x'(t - 1)", r"\dot{x}"),
    ],
)
def test_what_cannot_take_a_term_names_it(body, text, latex):
    model = copy.deepcopy(nk.equation(body)())
    assert latex in model._repr_latex_()
    with pytest.raises(ValueError, match="cannot take the term") as caught:
        nk.adjoint_equation(model)
    assert text in str(caught.value)


def test_events_at_one_moment_all_happen_and_see_the_state_before_it():
    @nk.equation
    def pair(t, u, v, spikes, top=1.0):
        first, second = nk.crossing(u(t) - top), nk.crossing(v(t) - top)
        count = nk.crossing(u(t) / top - 1)
        return 1 - u(t) * first - 0.2 * second, 1 - v(t) * second - 0.2 * first, count

    model = pair()
    x = nk.solve(model, 0.0, [0, 2.5]).x[-1]
    x[0].backward()  # they fire at top and 2 top + 0.2
    assert [*x.tolist(), model.top.grad.item()] == approx([0.1, 0.1, 2, -2])


@pytest.mark.parametrize(("times", "total"), [([0], 5), ([0, 12], 9), ([6], 4)])
def test_doses_by_the_clock(times, total):
    daily = nk.equation(inputs=["dose"])(lambda t, x, dose: dose(t % 24))()
    assert nk.solve(daily, 0.0, [0, 100], inputs={"dose": nk.Impulses(times)}).x[-1] == total


@nk.equation
def synapse(t, arrived, v, drive=1.5, tau=0.3):
    arrival = nk.crossing(v(t - tau) - 1)
    return arrival - arrived(t) / 10, drive - v(t) - v(t) * nk.crossing(v(t) - 1)


def arrivals(drive, tau, end):
    """The first state of `synapse`, whose neuron fires with a known period."""
    times = tau + torch.log(drive / (drive - 1)) * torch.arange(1, 100)[:, None]
    return ((times - end) / 10).exp().where(times < end, 0).sum(0)


@pytest.mark.parametrize("options", [{}, {"rtol": 1e-3}, {"method": "rk4", "dt": 0.2}])
def test_every_spike_arrives_though_the_reset_cuts_it_off(options):
    drive = torch.linspace(1.01, 3, 40, dtype=torch.float64)
    x = nk.solve(synapse(drive=drive), 0.0, [0, 20], **options).x[-1, :, 0]
    assert x.tolist() == approx(arrivals(drive, 0.3, 20).tolist(), rel=3e-3 if options else 1e-5)


def test_the_gradient_of_delayed_spikes(gradient):
    model, drive, tau = synapse(), leaf(1.5), leaf(0.3)
    nk.solve(model, 0.0, [0, 4], gradient=gradient).x[-1, 0].backward()
    arrivals(drive, tau, 4).backward()
    exact = [drive.grad.item(), tau.grad.item()]
    assert [model.drive.grad, model.tau.grad] == approx(exact, rel=1e-5)


@pytest.mark.parametrize("drive", [1.5, [1.45, 1.5, 1.55, 1.6]])
def test_a_spike_on_its_way_arrives_in_a_continuation(drive):
    model = synapse(drive=drive)
    with torch.no_grad():
        x = nk.solve(model, nk.solve(model, 0.0, [0, 1.2]), [1.2, 2]).x[-1, ..., 0]
        assert x.flatten().tolist() == approx(arrivals(model.drive, 0.3, 2).tolist(), rel=1e-5)


def test_a_spike_that_a_pulse_sets_off_arrives_too(gradient):
    @nk.equation(inputs=["pulse"])
    def relay(t, u, v, out, pulse, lag=0.25, tau=0.5):
        def rate(x, kick):
            return kick - x(t) * nk.crossing(x(t) - 1)

        passed = 1.2 * nk.crossing(u(t - tau) - 1)
        return rate(u, pulse(t - lag)), rate(v, passed), nk.crossing(v(t - tau) - 1) - out(t)

    model = relay()
    pulses = {"pulse": nk.Impulses([0, 1, 2], [2.0, 0.6, 0.6])}  # the first and the third fire
    x = nk.solve(model, 0.0, [0, 4], inputs=pulses, gradient=gradient).x[-1]
    x[2].backward()
    out = math.exp(-2.75) + math.exp(-0.75)
    assert [*x.tolist(), model.lag.grad, model.tau.grad] == approx([0, 0, out, out, 2 * out], 1e-5)


@nk.equation(inputs=["dose"])
def coincident(t, a, b, c, d, e, dose, tau=1.0):
    now = dose(t)
    halves = np.floor(2 * t / tau)
    by_clock = dose(t % tau) * (1 + d(t - tau))
    timed = nk.crossing(t / tau - 3) * (1 + c(t))
    return now * (1 + a(t - tau)), now * (t <= 3 * tau), now * halves, by_clock, timed


@pytest.mark.parametrize("tau", [1.0, 0.1, 0.3, 0.7, math.pi])
def test_a_coefficient_is_from_before_all_that_happens_at_its_instant(tau):
    doses = {"dose": nk.Impulses(np.arange(13) * tau)}
    x = nk.solve(coincident(tau=tau), 0.0, [0, 12.5 * tau], inputs=doses).x[-1]
    sums = [0, 0]
    for _ in range(13):
        sums.append(sums[-1] + 1 + sums[-2])
    assert x.tolist() == approx([sums[-1], 4, sum(range(1, 24, 2)), sums[-1], 1 + (1 + 3)])


def test_rounding_does_not_add_up_over_many_doses_a_delay_apart():
    model = nk.equation(inputs=["d"])(lambda t, x, d, tau=0.1: d(t) * (1 - x(t) + x(t - tau)))
    doses = {"d": nk.Impulses(np.arange(30_000) * 0.1)}  # they add 1, 0, 1, 0, ...
    assert nk.solve(model(), 0.0, [0, 2999.95], inputs=doses).x[-1].item() == approx(15_000)


def test_doses_of_one_instant_see_the_same_state_and_keep_their_own_lags(gradient):
    @nk.equation(inputs=["u"], shapes={"u": 2, "lag": 2})
    def two(t, x, y, u, lag=0.3, k=2.0):
        first, second = u[0](t - lag[0]), u[1](t - lag[1])
        return first * y(t) - x(t), k * second * x(t) - 2 * y(t)

    amounts = leaf([[1.0, 3.0]])
    model = two(lag=[0.3, 0.1 + 0.2])
    x = nk.solve(model, 1.0, [0, 1], inputs={"u": nk.Impulses([0], amounts)}, gradient=gradient).x
    x[-1].sum().backward()
    added = [math.exp(-0.6 - 0.7), 6 * math.exp(-0.3 - 1.4)]
    assert x[-1].tolist() == approx([math.exp(-1) + added[0], math.exp(-2) + added[1]], 1e-5)
    assert amounts.grad[0].tolist() == approx([added[0], added[1] / 3], 1e-5)
    assert model.lag.grad.tolist() == approx([-added[0], added[1]], 1e-5)
    assert nk.solve(model, 0.0, [0, 1], inputs={"u": nk.Impulses([0], 2.0)}).x.shape == (2, 2)
    with pytest.raises(TypeError, match=r"such as 'u\[0\]'"):
        nk.solve(model, 0.0, [0, 1], inputs={"u": [nk.Impulses([0])] * 2})


@nk.equation(inputs=["dose"])
def slowed(t, x, area, dose, a=0.1, lag=2.0):
    return dose(t - lag - a * x(t)), x(t)


@pytest.mark.parametrize(("a", "times"), [(0.1, [2, 2.3, 2.6]), (-0.5, [2] * 3), (-0.25, [2] * 3)])
def test_each_dose_is_given_once_wherever_a_jump_takes_its_lag(a, times, gradient):
    model = slowed(a=a)
    doses = {"dose": nk.Impulses([0, 0.2, 0.4])}
    x = nk.solve(model, 0.0, [0, 3], inputs=doses, gradient=gradient).x[-1]
    x[1].backward()
    assert x.tolist() == approx([3, sum(3 - time for time in times)])
    assert [model.lag.grad, model.a.grad] == approx([-3, -3 if a > 0 else 0])


def test_a_clock_that_the_state_can_set_back_is_refused():
    model = nk.equation(inputs=["dose"])(lambda t, x, dose: dose((t - x(t)) % 24))()
    with pytest.raises(ValueError, match="List every dose"):
        nk.solve(model, 0.0, [0, 50], inputs={"dose": nk.Impulses([1])})


def test_sympys_own_forms():
    with pytest.raises(ValueError, match=r"nk.crossing\(t - 1\).*nk.Impulses"):
        nk.equation(lambda t, x: sympy.DiracDelta(t - 1))
    model = nk.equation(lambda t, x: sympy.Derivative(x(t - 1), t) / 2 + 1)()
    assert nk.solve(model, 0.0, [0, 3]).x[-1].item() == approx(1 + 1.5 + 1.75)
    with pytest.raises(ValueError, match="second or higher"):
        nk.equation(lambda t, x: sympy.Derivative(x(t - 1).diff(t), t))


def test_a_forecast_keeps_the_doses_from_before_its_own():
    t = np.arange(12.0)
    doses = {"dose": nk.Impulses([0, 6], 2.0)}
    data = 2 * np.exp(-t / 2) + 2 * np.exp(3 - t / 2) * (t >= 6) + 1e-6 * np.cos(9 * t)
    result = nk.fit(bolus(), t, data, history=0.0, inputs=doses, fixed=["lag"])
    for new, all_doses in [([8], {0: 2, 6: 2, 8: 5}), ([4], {0: 2, 4: 5}), ([0], {0: 5}), ([], {})]:
        x = result.predict([13], inputs={"dose": nk.Impulses(new, 5.0)})
        exact = sum(amount * math.exp((time - 13) / 2) for time, amount in all_doses.items())
        assert x.item() == approx(exact, rel=1e-4)
    with pytest.raises(ValueError, match=r"give an nk\.Impulses"):
        result.predict([13], inputs={"dose": nk.Series([5, 20], [1, 1])})
    with pytest.raises(ValueError, match="write out its right-hand side"):
        nk.fit(bolus(), t, data, inputs=doses, observe=lambda t, C: C(t).diff(t))


@nk.equation
def neutral(t, x, c=0.4, tau=0.93):
    return -x(t) + c * x(t - tau).diff(t)


KNOTS = np.linspace(-1.3, 0, 21)
HEIGHTS = np.cos(7 * KNOTS)
SLOPES = np.diff(HEIGHTS) / np.diff(KNOTS)
SLOPED = {  # a history, and its slope
    "ramp": (lambda s: np.maximum(s + 0.4, 0), lambda s: 1.0 * (s > -0.4)),
    "raised": (lambda s: 1000 + abs(s + 0.4), lambda s: np.sign(s + 0.4)),
    "slight": (
        lambda s: np.sin(s) + abs(s + 0.4) / 1000,
        lambda s: np.cos(s) + np.sign(s + 0.4) / 1000,
    ),
    "lines": (lambda s: np.interp(s, KNOTS, HEIGHTS), lambda s: SLOPES[KNOTS.searchsorted(s) - 1]),
    "ripple": (lambda s: 1 + np.sin(200 * s) / 1000, lambda s: np.cos(200 * s) / 5),
}


@pytest.mark.parametrize("taped", [True, False])
@pytest.mark.parametrize("name", SLOPED)
def test_a_neutral_terms_delay_has_its_gradient_from_any_history_function(name, taped):
    history, slope = SLOPED[name]
    model = neutral()
    given = history if taped else lambda s: history(np.array(s.tolist()))
    nk.solve(model, given, [0, 0.9]).x[-1].backward()
    corners = [s for s in [*KNOTS, -0.4] if -0.93 < s < -0.03]
    by_c = quad(lambda s: math.exp(s + 0.03) * slope(s), -0.93, -0.03, points=corners, limit=200)[0]
    by_tau = 0.4 * (by_c + math.exp(-0.9) * slope(-0.93) - slope(-0.03))  # by parts
    assert [model.c.grad, model.tau.grad] == approx([by_c, by_tau], rel=2e-5)


def test_a_neutral_term_reads_a_past_that_was_solved_in_pieces():
    @nk.equation
    def relay(t, x, tau=0.8):
        return 1.0 * (x(t - tau) < 0.5) - 0.7 * x(t) + 0.3 * x(t - 1.3 * tau).diff(t)

    def by_tau(past):
        model = relay()
        nk.solve(model, past, [5, 8]).x[-1].backward()
        return model.tau.grad.item()

    past = 0.1
    for span in itertools.pairwise([0, 2, 4, 4.5, 4.8, 5]):  # 4.8 is a delay after 4
        past = nk.solve(relay(), past, span)
    whole = copy.deepcopy(nk.solve(relay(), 0.1, [0, 5]))
    ends = [nk.solve(relay(tau=0.8 + h), whole, [5, 8], rtol=1e-11).x[-1] for h in (1e-5, -1e-5)]
    assert by_tau(copy.deepcopy(past)) == approx((ends[0] - ends[1]).item() / 2e-5, rel=1e-5)
    with pytest.raises(NotImplementedError, match="cannot pass back"):
        by_tau(past)


def test_a_learned_corner_under_a_neutral_term():
    a = leaf(0.4)
    nk.solve(neutral(), lambda s: a * torch.relu(s + 0.4), [0, 0.9]).x[-1].backward()
    assert a.grad.item() == approx(0.4 * math.exp(-0.9) + 0.4 * (1 - math.exp(-0.37)))
    with pytest.raises(NotImplementedError, match=r"corner near t = -0\.4"):
        nk.solve(neutral(), lambda s: torch.relu(s + a), [0, 0.9]).x[-1].backward()


@pytest.mark.parametrize("c", [0.88, 0.93])
def test_a_neutral_term_with_no_delay_reaches_the_end(c):
    x = nk.solve(neutral(c=c, tau=0.0), lambda s: abs(s + 0.4), [0, 0.2, 3], rtol=8.5e-4).x
    assert x[1:, 0].tolist() == approx(0.4 * np.exp(np.array([0.2, 3]) / (c - 1)), abs=2e-3)


@pytest.mark.parametrize("lag", [0.7, 5.0])
def test_a_daily_schedule_with_a_lag_inside_its_clock(lag):
    @nk.equation(inputs=["dose", "drip"])
    def daily(t, x, y, dose, drip, lag=1.0):
        return dose((t - lag) % 24) - 0.1 * x(t), drip((t - lag) % 24)

    model = daily(lag=lag)
    inputs = {"dose": nk.Impulses([0, 8], [1, 2]), "drip": nk.Series([0, 24], [0, 24])}
    x, y = nk.solve(model, 0.0, [0, 66], inputs=inputs).x[-1]
    ages = 66 - lag - 24 * np.arange(3)
    exact = np.exp(-0.1 * ages).sum() + 2 * np.exp(-0.1 * (ages - 8)).sum()
    area = 24 * lag - lag**2 / 2 + 24**2 + (18 - lag) ** 2 / 2
    slopes = [torch.autograd.grad(end, model.lag, retain_graph=True)[0].item() for end in (x, y)]
    assert [x.item(), y.item()] == pytest.approx([exact, area], rel=1e-6)
    assert slopes == pytest.approx([0.1 * exact, 6], rel=1e-5)


def test_two_doses_at_one_instant_each_move_their_own_echo():
    @nk.equation(inputs=["dose"])
    def pair(t, a, b, total, dose, first=0.5, second=0.5):
        return dose(t - first), dose(t - second), a(t - 1) + 3 * b(t - 1.25)

    model = pair()
    nk.solve(model, 0.0, [0, 4], inputs={"dose": nk.Impulses([1.0])}).x[-1, 2].backward()
    assert [model.first.grad.item(), model.second.grad.item()] == approx([-1, -3])
