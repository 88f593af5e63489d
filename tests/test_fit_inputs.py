"""Histories, initial states, inputs and instruments reach `nk.fit` as they reach the solver."""

import copy
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import sympy
import torch
from pytest import approx
from scipy.integrate import quad
from scipy.special import gammainc

import nddekit as nk
from nddekit import systems

T = np.linspace(0, 10, 101)


def exact(model, history, t=T, **options):
    return nk.solve(model, history, t, rtol=1e-10, **options).x.detach().numpy()


def noisy(x, sd, seed=0):
    return np.random.default_rng(seed).normal(x, sd)


@nk.equation
def feedback(t, x, a=1.0, tau=1.0):
    return -a * x(t - tau)


@nk.equation
def fading(t, x, k=0.5):
    return -k * x(t)


@nk.equation(inputs=["u"])
def tank(t, x, u, rate=0.5, dead=1.0):
    return u(t - dead) - rate * x(t)


def wave(s, b=0.5):
    return 1 + b * torch.sin(6 * s)


def bump(s, b=0.5):
    return 1.5 + 20 * b * torch.exp(-(((s + 0.6) / 0.02) ** 2))


def step(s, b=0.5):
    return torch.where(s < -b, 2.0, 0.5)


def root(s, b=0.5):  # undefined before -2, which only trials with a long delay read
    return b * torch.sqrt(2 + s)


def in_numpy(s, b=0.5):
    return 1 + b * np.sin(6 * s)


@pytest.mark.parametrize("shape", [wave, bump, step, root, in_numpy])
def test_a_history_function_is_resolved_whatever_the_bounds(shape):
    model, t = systems.logistic(r=1.2, tau=1.3), np.linspace(0, 20, 81)
    data = exact(model, lambda s: shape(s, 0.4), t)
    result = nk.fit(model, t, data, history=shape, fixed=["r", "a"])
    assert result.params == approx({"r": 1.2, "a": 1, "tau": 1.3, "b": 0.4}, abs=1e-4)


def test_a_history_in_plain_python():
    t = np.linspace(0, 1, 21)
    data = 2 - 1.5 * t - 0.25 * t**2  # from the history 2 + s / 2, by the method of steps
    history = lambda s, b=0.1: 2 + b * math.fmod(s, 9) if s < 0 else 2  # noqa: E731
    result = nk.fit(feedback(), t, data, history=history, fixed=["a", "tau"], search="local")
    assert result.params["b"] == approx(0.5, abs=1e-6)


def test_a_term_of_the_history_that_starts_at_zero_is_found():
    data = exact(feedback(), lambda s: wave(s, 0.4))
    history = lambda s, b=0.0: wave(s, b)  # noqa: E731
    result = nk.fit(feedback(), T, data, history=history, fixed=["a", "tau"], search="local")
    assert result.params["b"] == approx(0.4, abs=1e-6)


class Line(torch.nn.Module):
    def __init__(self, slope, level):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)
        self.line.weight.data.fill_(slope)
        self.line.bias.data.fill_(level)

    def forward(self, s):
        return self.line(s[:, None])


def test_a_module_history_is_fitted_unless_it_is_held():
    t = np.linspace(0, 1, 21)
    data = 2 - 1.5 * t - 0.25 * t**2  # from the history 2 + s / 2, by the method of steps
    module = Line(0.1, 1.0)
    result = nk.fit(feedback(), t, data, history=module, fixed=["a", "tau"])
    assert result.params["history.line.weight"] == approx(0.5, abs=1e-6)
    assert result.params["history.line.bias"] == approx(2, abs=1e-6)
    assert module.line.bias.item() == 1 and module.line.bias.dtype == torch.float32
    held = nk.fit(feedback(), t, data, history=module, fixed=["history", "tau"])
    assert held.params["history.line.bias"] == 1 and held.stderr["history.line.bias"] == 0


@pytest.mark.parametrize(
    ("history", "truth"),
    [
        (("1 - I0", "I0", 0), {"I0": 0.01}),
        (("1 - share / 2", "share / 2", "0"), {"share": 0.02}),
        (("1 - exp(u)", "exp(u)", 0.0), {"u": np.log(0.01)}),
        ((1 - sympy.Symbol("I0"), "I0", 0), {"I0": 0.01}),
        (("1 - gamma / 10", "gamma / 10", 0), {}),
    ],
)
def test_expressions_in_the_history(history, truth):
    t, values = np.arange(60.0), {"beta": 0.5, "gamma": 0.1, "tau": 2.0}
    infected = exact(systems.sir(**values), [0.99, 0.01, 0], t)[:, 1]
    result = nk.fit(systems.sir(), t, infected, observe="I", history=history)
    assert result.params == approx(values | truth, rel=1e-4)


@pytest.mark.parametrize(
    "text", ["open('made', 'w')", "a.b", "2 ^ k", "9 ** 9 ** 9", "1 / 0", "k +", "", "-" * 9999]
)
def test_text_in_the_history_is_never_run(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="neither a name nor an expression"):
        nk.fit(feedback(), T, np.cos(T), history=text)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["1 - x", "1 + t"])
def test_a_history_expression_cannot_name_what_varies(text):
    with pytest.raises(ValueError, match="is not a parameter"):
        nk.fit(feedback(), T, np.cos(T), history=text)


def test_a_jump_at_the_initial_time():
    t = np.linspace(0, 2.5, 26)
    data = 3 - 0.8 * 3 * np.maximum(t - 1.3, 0)  # the history is 0, and x jumps to 3
    assert nk.fit(feedback(), t, data, history=0, x0=3).params == approx({"a": 0.8, "tau": 1.3})
    result = nk.fit(feedback(), t, data, x0="dose")
    assert result.params == approx({"a": 0.8, "tau": 1.3, "dose": 3, "x0_history": 0}, abs=1e-6)
    assert result.predict([-0.1, 0, 2.3], x0="2 * dose")[:, 0] == approx([0, 6, 1.2], abs=1e-5)
    assert nk.fit(fading(), t, 3 * np.exp(-t), x0=3).params == approx({"k": 1})


PULSES = [
    nk.Series([-1, 0, 0.1, 20], [0, 10, 0, 0], "previous"),
    nk.Series([0, 0.2, 0.3, 0.4, 20], [0, 0, 10, 0, 0]),
    nk.Series([-5, -2, 20], [0, 1, 1], "previous"),
]


@pytest.mark.parametrize("pulse", PULSES)
def test_an_input_before_the_first_sample_is_not_lost(pulse):
    t = np.arange(1.0, 12.0, 0.5)
    data = exact(tank(dead=0.4), 0.0, np.r_[-5, t], inputs={"u": pulse})[1:]
    result = nk.fit(tank(), t, data, history=0.0, inputs={"u": pulse}, bounds={"dead": (0, 3)})
    assert result.params == approx({"rate": 0.5, "dead": 0.4}, abs=1e-4)
    assert "t0" in str(result)


def test_a_pulse_in_the_equation_before_the_first_sample_is_not_lost():
    @nk.equation
    def infusion(t, x, rate=0.5, lag=1.0):
        return sympy.Heaviside(t - lag) - sympy.Heaviside(t - lag - 0.5) - rate * x(t)

    t = np.arange(1.0, 12.0, 0.5)
    data = (np.exp(0.25) - 1) * 2 * np.exp(-(t - 0.2) / 2)
    result = nk.fit(infusion(), t, data, history=0.0)
    assert result.params == approx({"rate": 0.5, "lag": 0.2}, abs=1e-4)


@pytest.mark.parametrize("switch", [-20, 110, 1990])
def test_a_switch_before_the_first_sample_on_a_clock_that_is_far_from_zero(switch):
    @nk.equation
    def heated(t, x, gain=1.0, lag=10.0, dead=1.0):
        return (gain * (t - dead > switch) - x(t)) / lag

    t = switch + np.arange(20.0, 110.0)
    result = nk.fit(heated(), t, 2 * (1 - np.exp(-(t - switch - 7) / 20)), history=0)
    assert result.params == approx({"gain": 2, "lag": 20, "dead": 7}, rel=1e-4)


@pytest.mark.parametrize("first", [0.0, 3.0], ids=["after the first sample", "before it"])
def test_a_switch_under_a_gamma_kernel_whose_shape_is_fitted(first):
    @nk.equation
    def absorbed(t, x, start=1.5, mean=2.5, shape=2.0):
        return nk.average(lambda s: 1.0 * (t - s > start), nk.Gamma(mean, shape)) - 0.2 * x(t)

    t = np.arange(first, 15.0, 0.25)
    since = np.maximum(t - 1, 0)  # the kernel has the shape 3 and the rate 1.5
    cleared = np.exp(-0.2 * since) * (1.5 / 1.3) ** 3 * gammainc(3, 1.3 * since)
    result = nk.fit(absorbed(), t, (gammainc(3, 1.5 * since) - cleared) / 0.2, history=0)
    assert result.params == approx({"start": 1, "mean": 2, "shape": 3}, rel=1e-3)


@pytest.mark.parametrize(
    "argument",
    [
        lambda t, c: t - np.maximum(c, -30),
        lambda t, c: abs(c) * (t - c),
        lambda t, c: t - c - np.floor(c / 100) - 1,
        lambda t, c: 2**c * (t - c),
    ],
    ids=["maximum", "abs", "floor", "power"],
)
def test_a_switch_before_the_first_sample_whose_time_is_a_function_of_a_parameter(argument):
    model = nk.equation(lambda t, x, c=-4.0, k=0.2: 1.0 * (argument(t, c) > 0) - k * x(t))()
    result = nk.fit(model, T, (1 - np.exp(-0.3 * (T + 3))) / 0.3, history=0)
    assert result.params == approx({"c": -3, "k": 0.3}, rel=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_time_at_which_an_instrument_jumps(seed):
    t = np.linspace(0, 20, 121)
    data = np.random.default_rng(seed).normal(2 * np.exp(-0.2 * t) + 0.4 * (t > 8.1), 0.02)
    model = nk.equation(lambda t, x, k=1.0: -k * x(t))()
    result = nk.fit(model, t, data, history=2, observe=lambda t, x, b=0.1, c=5.0: x + b * (t > c))
    assert t[48] <= result.params["c"] < t[49]
    assert [result.params["k"], result.params["b"]] == approx([0.2, 0.4], rel=0.03)
    assert result.interval("c") == approx((t[48], t[49]), abs=0.05)


@pytest.mark.parametrize("origin", [100, 2000, -500, 1.7e6])
def test_the_time_of_a_step_is_found_wherever_the_clock_starts(origin):
    model = nk.equation(lambda t, x, k=1.0, on=1.0: 1.0 * (t > on) - k * x(t))()
    t = np.arange(0, 20.1, 0.5)
    exact = 2 * (1 - np.exp(-0.5 * np.maximum(t - 8.2, 0)))
    result = nk.fit(model, origin + t, np.random.default_rng(0).normal(exact, 0.01), history=0)
    assert [result.params["k"], result.params["on"] - origin] == approx([0.5, 8.2], rel=0.01)


def test_the_year_in_which_an_instrument_jumps():
    t = np.linspace(0, 20, 121)
    data = np.random.default_rng(0).normal(2 * np.exp(-0.2 * t) + 0.4 * (t > 8.1), 0.02)
    model = nk.equation(lambda t, x, k=1.0: -k * x(t))()

    def instrument(t, x, b=0.1, c=5.0):
        return x + b * (t > c)

    result = nk.fit(model, 2000 + t, data, history=2, observe=instrument)
    assert t[48] <= result.params["c"] - 2000 < t[49]


def test_pi_in_the_history_is_the_number():
    t = np.linspace(0, 5, 30)
    model = nk.equation(lambda t, x, k=1.0: -k * x(t))()
    result = nk.fit(model, t, np.pi / 4 * np.exp(-0.3 * t), history="pi / 4")
    assert result.params == approx({"k": 0.3}, rel=1e-5)


def test_an_input_that_merely_covers_the_delay_moves_nothing():
    s = np.linspace(-5, 10, 61)
    inputs = {"u": nk.Series(s, np.sin(s))}
    data = noisy(exact(tank(dead=0.7), 2.0, inputs=inputs), 0.01)
    result = nk.fit(tank(), T, data, history=2.0, inputs=inputs)
    assert result.params == nk.fit(tank(), T, data, history=2.0, inputs=inputs, t0=0).params


X = 2 * np.exp(-0.5 * T)


@pytest.mark.parametrize(
    ("observe", "data", "truth"),
    [
        (lambda x: x * sympy.Heaviside(x - 0.8), X * (X > 0.8), {}),
        (lambda x, top=1.0: sympy.Min(x, top), np.minimum(X, 1.5), {"top": 1.5}),
        (lambda x: sympy.Piecewise((x, x < 1), (x**2, True)), np.maximum(X, X**2), {}),
        (lambda x: sympy.erf(x), torch.erf(torch.tensor(X)), {}),
        (lambda x: np.log(x), np.log(X), {}),
        (lambda t, x, drift=0.0: x(t) + drift * t, X + 0.03 * T, {"drift": 0.03}),
        (lambda t, x: x(t - 1) - x, np.minimum(2, X * np.exp(0.5)) - X, {}),
        (lambda t, x, lag=3.0: x(t - lag), np.minimum(2, X * np.exp(0.5 * 1.27)), {"lag": 1.27}),
    ],
)
def test_what_an_instrument_may_see(observe, data, truth):
    result = nk.fit(fading(k=2.0), T, data, history=2.0, observe=observe)
    assert result.params == approx({"k": 0.5} | truth, abs=1e-5)
    assert result.predict(T, observed=True)[:, 0] == approx(np.asarray(data), abs=1e-5)


def test_a_reporting_delay_has_the_error_of_its_closed_form():
    def closed(k, lag):
        return 2 * np.exp(-k * np.maximum(T - lag, 0))

    observe = lambda t, x, lag=3.0: x(t - lag)  # noqa: E731
    data = noisy(closed(0.5, 1.27), 0.02)
    result = nk.fit(fading(), T, data, history=2.0, observe=observe, sigma=0.02)
    k, lag = result.params.values()
    J = np.array([closed(k + 1e-7, lag), closed(k, lag + 1e-7)]) - closed(k, lag)
    errors = 0.02 * 1e-7 * np.sqrt(np.diag(np.linalg.inv(J @ J.T)))
    assert list(result.stderr.values()) == approx(errors, rel=1e-3)
    assert "clearly better than no delay" in str(result)


def test_an_instrument_may_see_an_input():
    inputs = {"u": nk.Series([0, 2, 10], [0, 1, 1], "previous")}
    data = exact(tank(dead=0.7), 0.0, inputs=inputs)[:, 0] + 0.3 * (T >= 2)
    observe = lambda x, u, leak=0.0: x + leak * u  # noqa: E731
    result = nk.fit(tank(), T, data, history=0.0, inputs=inputs, observe=observe)
    assert result.params == approx({"rate": 0.5, "dead": 0.7, "leak": 0.3}, abs=1e-5)


def test_an_instrument_may_see_an_array():
    @nk.equation(shapes={"x": 2, "k": 2})
    def pair(t, x, k=(1.0, 2.0)):
        return -k * x(t)

    def observe(t, x, lag=0.5):
        return np.sum(x), x(t - lag)[0]

    data = np.column_stack([X + np.exp(-3 * T), np.minimum(2, X * np.exp(0.5 * 1.27))])
    result = nk.fit(pair(), T, data, history=(2, 1), observe=observe, bounds={"k": (0, 9)})
    assert result.params == approx({"k[0]": 0.5, "k[1]": 3, "lag": 1.27}, abs=1e-5)
    assert result.model.k.tolist() == approx([0.5, 3], abs=1e-5)


def test_a_python_branch_in_observe_is_refused():
    with pytest.raises(TypeError, match="Piecewise"):
        nk.fit(fading(), T, X, observe=lambda x: x if x == 1 else 2 * x)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize(
    "options",
    [
        {"history": lambda s, b=0.3: 2 + b * s},
        {"history": lambda s: 2 + 0 * s, "observe": lambda t, x, lag=0.1: x(t - lag)},
        {"history": Line(0.0, 2.0), "loss": "huber"},
        {"history": "data", "bounds": {"tau": (0, 2)}},
        {"history": nk.Series([-9, 0], [2, 2]), "sigma": 0.02},
    ],
)
def test_results_survive_copying(clone, options):
    data = noisy(exact(systems.logistic(), 2.0), 0.02)
    result = nk.fit(systems.logistic(), T, data, search="local", **options)
    twin = clone(result)
    assert twin.interval("tau") == result.interval("tau") and twin.aic == result.aic
    np.testing.assert_array_equal(twin.band(T), result.band(T))


def test_a_result_does_not_follow_later_changes_to_its_arguments():
    history, u = torch.tensor([0.0, 0.0]), torch.tensor([0.0, 1.0, 1.0])
    options = {"inputs": {"u": nk.Series([0, 2, 10], u, "previous")}}
    options["history"] = nk.Series([-9, 0], history)
    result = nk.fit(tank(), T, exact(tank(), **options), **options)
    before = result.predict(T)
    history += 1
    u += 1
    np.testing.assert_array_equal(result.predict(T), before)


def test_labels_that_name_the_states_decide_their_order():
    @nk.equation
    def pair(t, x, y, a=0.8):
        return -a * x(t), -2 * a * y(t)

    t = np.linspace(0, 3, 12)
    table = pd.DataFrame({"y": 2 * np.exp(-1.6 * t), "x": np.exp(-0.8 * t)})
    result = nk.fit(pair(a=0.5), t, table, observe=["x", "y"], history=table.iloc[0])
    assert result.params["a"] == pytest.approx(0.8, rel=1e-4)
    with pytest.raises(ValueError, match="in one order"):
        nk.fit(pair(), [t, t], [table, table[["x", "y"]]])
    with pytest.raises(ValueError, match="sigma has the columns"):
        nk.fit(pair(), t, table, sigma=pd.Series({"x": 0.1, "y": 0.2}))


def test_a_power_below_one_of_a_state_that_starts_from_rest():
    @nk.equation
    def effect(t, C, E, n=1.5, tau=1.0):
        return 1 - C(t), C(t - tau) ** n - E(t)

    t = np.linspace(0, 8, 30)
    since = np.maximum(t - 1.3, 0)
    areas = [quad(lambda s: np.exp(s) * (1 - np.exp(-s)) ** 0.6, 0, end)[0] for end in since]
    E = np.exp(-since) * areas
    result = nk.fit(effect(), t, E, observe="E", history=0)
    assert result.params == pytest.approx({"n": 0.6, "tau": 1.3}, rel=1e-3)
