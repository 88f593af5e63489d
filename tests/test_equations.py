"""Models written as mathematics: reading them, batches, inputs, switches and varying delays."""

import copy
import math
import pickle

import numpy as np
import pytest
import sympy
import torch
from pytest import approx
from reference import CASES, MODELS, leaf, linear
from scipy.special import expit

import nddekit as nk
from nddekit.models.pieces import Past
from nddekit.solver.simulator import Simulator


def value_and_slopes(model, history, end, **options):
    x = nk.solve(model, history, [0, end], **options).x[-1, 0]
    return [x.item(), *(g.item() for g in torch.autograd.grad(x, list(model.parameters())))]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t, x: math.exp(x(t)), "sympy.exp"),
        (lambda t, x: torch.exp(x(t)), "sympy.exp"),
        (lambda t, x: 1 if x(t) > 0 else 0, "Piecewise"),
        (lambda t, x, a=1.0: x(t) if a == 1 else 0, "Piecewise"),
        (lambda t, x, a=1.0: x(t) if a else 0, "Piecewise"),
        (lambda t, x: max(x(t), 0), "sympy.Max"),
        (lambda t, x: 2 * x, r"write x\(t\)"),
        (lambda t, x: x, r"write x\(t\)"),
        (lambda t, x, r: r(t) * x(t), "default value"),
        (lambda t, x: sympy.besselj(0, x(t)), "cannot hold"),
        (lambda t, x: sympy.Symbol("k") * x(t), "uses k"),
        (lambda t, x: sympy.I * x(t), "not a real number"),
        (lambda t, x, training=1.0: x(t), "Rename"),
    ],
)
def test_what_is_not_an_equation(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nk.equation(function)


def test_a_misspelt_parameter():
    with pytest.raises(TypeError, match="Did you mean 'tau'"):
        linear(tua=2.0)


def test_names_that_mean_something_to_python_or_sympy():
    @nk.equation
    def odd(t, I, lambda_=1.0, gamma=1.0, E=1.0, τ=1.0, exp=1.0, p0=1.0):  # noqa: E741
        return -lambda_ * gamma * E * exp * p0 * I(t - τ)

    model = odd()
    assert value_and_slopes(model, 1.0, 1.5) == approx([-0.375, *[-1.25] * 3, -0.5, -1.25, -1.25])
    assert r"\lambda = 1" in model._repr_latex_()


def test_a_model_is_an_ordinary_module():
    model = linear(a=2.0, tau=torch.tensor(0.5))
    assert [name for name, _ in model.named_parameters()] == ["a"]
    other = linear()
    other.load_state_dict(model.state_dict())
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.replace()):
        assert nk.solve(twin, 1.0, [0, 1]).x[-1].item() == approx(-0.5)
    model.tau = 2.0
    assert nk.solve(model, 1.0, [0, 1]).x[-1].item() == approx(-1)


def test_a_batch_equals_its_members(gradient):
    r, tau, c = leaf([[0.5], [1.5]]), leaf([0.4, 1.0, 2.0]), leaf([[[[0.5]]], [[[2.0]]]])
    x = nk.solve(nk.systems.logistic(r=r, tau=tau), c, [0, 1, 3], gradient=gradient).x
    assert x.shape == (3, 2, 2, 3, 1)
    members = [
        nk.solve(nk.systems.logistic(r=r[j, 0], tau=tau[k]), c[i, 0, 0], [0, 1, 3]).x[-1]
        for i, j, k in np.ndindex(2, 2, 3)
    ]
    ours, theirs = x[-1].flatten(), torch.cat(members)
    assert torch.allclose(ours, theirs, atol=1e-6)
    slopes = (torch.autograd.grad(y.square().sum(), (r, tau, c)) for y in (ours, theirs))
    assert all(torch.allclose(*pair, atol=1e-4) for pair in zip(*slopes, strict=True))


def test_a_large_batch_goes_over_threads():
    a = leaf(np.linspace(0, 2, 5000))
    x = nk.solve(linear(a=a), 1.0, [0, 2]).x[-1, :, 0]
    x.sum().backward()
    assert torch.allclose(x, 1 - 2 * a + a**2 / 2) and torch.allclose(a.grad, a - 2)
    assert nk.solve(linear(a=torch.zeros(0)), 1.0, [0, 2]).x.shape == (2, 0, 1)


def test_a_long_solve_outgrows_its_first_workspace():
    model = linear(a=1.0, tau=math.pi / 2)
    solution = nk.solve(model, torch.sin, [0, 20_000])
    assert solution.steps > 50_000
    assert solution(19_999.5).item() == approx(math.sin(19_999.5), abs=1e-3)


def test_failed_members_can_be_nan(gradient):
    model = nk.equation(lambda t, x, a=1.0: a * x(t) ** 2)(a=[0.25, 1.0])
    with pytest.raises(nk.SolveError, match=r"member \[1\]"):
        nk.solve(model, 1.0, [0, 2])
    x = nk.solve(model, 1.0, [0, 2], on_failure="nan", gradient=gradient).x[-1, :, 0]
    x.nansum().backward()
    assert x[1].isnan() and [x[0].item(), *model.a.grad] == approx([2, 8, 0], rel=1e-5)


def test_shapes_that_do_not_match():
    with pytest.raises(ValueError, match=r"last axis.*\(n, 1\)"):
        nk.solve(linear(), [1.0, 2.0], [0, 1])
    with pytest.raises(ValueError, match=r"a \(2,\), tau \(3,\)"):
        nk.solve(linear(a=[1, 2], tau=[1, 2, 3]), 1.0, [0, 1])


@nk.equation(inputs=["u"])
def heater(t, x, u, gain=2.0, lag=3.0, dead=0.7):
    return (gain * u(t - dead) - x(t)) / lag


def test_a_step_test(gradient):
    u = leaf([0.0, 1.0, 1.0])
    inputs = {"u": nk.Series([0, 1, 5], u, "previous")}
    fall = math.exp(-(5 - 1.7) / 3)
    expected = [2 * (1 - fall), 1 - fall, -2 * fall * 3.3 / 9, -2 * fall / 3]
    found = value_and_slopes(heater(), 0.0, 5, inputs=inputs, gradient=gradient)
    assert found == approx(expected, rel=1e-5)
    x = nk.solve(heater(), 0.0, [0, 5], inputs=inputs, gradient=gradient).x[-1, 0]
    before = 2 * (fall - math.exp(-5 / 3))
    assert torch.autograd.grad(x, u)[0].tolist() == approx([before, expected[0], 0], rel=1e-5)


def test_inputs_must_be_given_and_long_enough():
    with pytest.raises(ValueError, match=r"inputs \['u'\]"):
        nk.solve(heater(), 0.0, [0, 5])
    with pytest.raises(ValueError, match="beyond the end"):
        nk.solve(heater(), 0.0, [0, 5], inputs={"u": nk.Series([0, 4], [1, 1])})


SWITCHES = {
    "in time": (lambda t, x, d=0.5: sympy.Heaviside(t - d), 0.0, [1.5, -1]),
    "until a time": (lambda t, x, d=0.5: sympy.Piecewise((1, t < d), (0, True)), 0.0, [0.5, 1]),
    "a window": (
        lambda t, x, d=0.5: sympy.Piecewise((1, (t > d) & (t <= 3 * d)), (0, True)),
        0.0,
        [1, 2],
    ),
    "a square wave": (
        lambda t, x, w=20.0: sympy.Heaviside(sympy.sin(w * t)),
        0.0,
        [2 - 6 * math.pi / 20, 6 * math.pi / 400],
    ),
    "on the state": (lambda t, x, c=0.5: 1 + 2 * sympy.Heaviside(x(t) - c), 0.0, [5, -2]),
    "a relay": (lambda t, x, tau=0.6: -sympy.sign(x(t - tau)), 0.5, [0.3, -2]),
    "a relay at rest": (lambda t, x, tau=0.6: -sympy.sign(x(t - tau)), 0.0, [0, 0]),
    "a corner": (lambda t, x, c=1.0: sympy.Min(x(t), c), 0.5, [3 - math.log(2), 2 - math.log(2)]),
    "a Hill function at 0": (lambda t, x, n=2.5: 1 / (1 + x(t - 3) ** n), 0.0, [2, 0]),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_switches(name, gradient):
    function, history, expected = SWITCHES[name]
    found = value_and_slopes(nk.equation(function)(), history, 2, gradient=gradient)
    assert found == approx(expected, abs=1e-5)


def test_a_switch_that_slides_is_an_error():
    with pytest.raises(nk.SolveError, match=r"near t = 1:.*back and forth"):
        nk.solve(
            nk.equation(lambda t, x: sympy.Piecewise((-1, x(t) > 0), (1, True)))(), 1.0, [0, 2]
        )


VARYING = {
    "in time": lambda t, x, a=0.8, b=0.4: -x(t - a - b * sympy.sin(3 * t)),
    "with the state": lambda t, x, a=0.8, b=0.4: -x(t - a - b * x(t) ** 2),
    "vanishing": lambda t, x, a=0.8, b=0.4: -b * x(t - a * x(t) ** 2) + sympy.sin(t),
    "nested": lambda t, x, a=0.8, b=0.4: -x(t - 1 - b * sympy.tanh(x(t - a))),
}


@pytest.mark.parametrize("name", VARYING)
def test_varying_delays(name, gradient):
    equation, x0 = nk.equation(VARYING[name]), 1.0 if name == "vanishing" else 0.6

    def end(**values):
        return nk.solve(equation(**values), torch.cos, [0, 4], x0=x0, rtol=1e-12).x[-1].item()

    a = (end(a=0.8 + 1e-5) - end(a=0.8 - 1e-5)) / 2e-5
    b = (end(b=0.4 + 1e-5) - end(b=0.4 - 1e-5)) / 2e-5
    found = value_and_slopes(equation(), torch.cos, 4, x0=x0, gradient=gradient)
    assert found == approx([end(), a, b], abs=5e-5)


def test_a_varying_delay_makes_breakpoints():
    solution = nk.solve(MODELS["state_dependent_delay"][0](a=1.0), 1.0, [1, 10])
    assert solution.breakpoints.tolist() == approx([1, math.e, math.e**2], rel=1e-6)


@pytest.mark.parametrize("time", [lambda t, x: 2 * t, lambda t, x: t - x(t)])
def test_looking_into_the_future(time):
    with pytest.raises(nk.SolveError, match="future"):
        nk.solve(nk.equation(lambda t, x: -1 - x(time(t, x)))(), 0.5, [0, 2])


@pytest.mark.parametrize(
    "name", ["logistic", "at_equilibrium", "forcing_switched_off", *list(CASES)[-3:]]
)
def test_forward_sensitivities(name):
    case, equation = CASES[name], MODELS[name][0]
    values, count = case["parameters"], len(equation.parameters)
    past = Past.constant(np.array([[values.get("c", 1.0)], *[[0.0]] * count]), case["t"][0])
    params = [values[key] for key in equation.parameters]
    lanes = Simulator(equation, case["t"]).tangents(params, past, np.eye(count))[0]
    for lane, key in enumerate(equation.parameters, start=1):
        expected = np.array(case["dx"][key])
        assert abs(lanes[:, lane] - expected).max() < 1e-4 * max(1, abs(expected).max())


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        ("logistic", [1.0]),
        ("decay", [0.0]),
        ("mackey_glass", [1.0]),
        ("planar_tanh", [0.0, 0.0]),
        ("blowflies", [450 * math.log(8 / 0.19)]),
        ("el_nino", [0.5]),
        ("sir", [0.7, 0.0, 0.3]),
    ],
)
def test_ready_made_equations_rest_at_their_equilibria(name, rest):
    model = getattr(nk.systems, name)()
    assert nk.solve(model, rest, [0, 5]).x[-1].tolist() == approx(rest, abs=1e-9)
    start = np.array(rest) + 0.1
    twin = nk.solve(nk.DDE(model.field, model.delays), start, [0, 3]).x
    assert torch.allclose(nk.solve(model, start, [0, 3]).x, twin, rtol=1e-6)


def test_a_constant_leads_a_difference_in_latex():
    assert r"\left(1 - a x" in nk.systems.logistic()._repr_latex_()


def test_calling_a_model_points_to_replace():
    with pytest.raises(TypeError, match=r"model\.replace\(tau=\.\.\.\)"):
        nk.systems.logistic()(tau=2.0)


# Functions of u that overflow as they are written, each with its integral from 0.
OVERFLOWING = {
    "logistic": (lambda u: np.exp(u) / (1 + np.exp(u)), lambda u: np.logaddexp(u, 0)),
    "its slope": (lambda u: np.exp(u) / (1 + np.exp(u)) ** 2, expit),
    "tanh": (lambda u: (np.exp(u) - 1) / (np.exp(u) + 1), lambda u: 2 * np.logaddexp(u, 0) - u),
    "softmax": (
        lambda u: np.exp(u) / (np.exp(u) + np.exp(-u)),
        lambda u: np.logaddexp(2 * u, 0) / 2,
    ),
    "softplus": (lambda u: np.log(1 + np.exp(u)) - np.log1p(np.exp(-u)), lambda u: u**2 / 2),
    "sinh / cosh": (lambda u: np.sinh(u) / np.cosh(u), lambda u: np.logaddexp(u, -u)),
    "log cosh": (
        lambda u: np.log(np.cosh(u + 1)) - np.log(np.cosh(u)),
        lambda u: abs(u + 0.5),  # far from 0
    ),
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_exponentials_that_cancel_do_not_overflow(name, gradient):
    f, integral = OVERFLOWING[name]
    model = nk.equation(lambda t, x, c=1.0: 1000 * f(1000 * (t - c)))()
    x, slope = value_and_slopes(model, 1.0, 3, gradient=gradient)
    assert x == approx(1 + integral(2000) - integral(-1000), rel=1e-5)
    rise = np.diff([(integral(u + 1) - integral(u - 1)) / 2 for u in (-1000, 2000)]).item()
    assert slope == approx(-1000 * rise, rel=1e-4, abs=0.01)
