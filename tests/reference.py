"""The seventeen equations of cases.json, as equations and as PyTorch fields."""

import json
from pathlib import Path

import sympy
import torch

import nddekit as nk

CASES = {
    case["name"]: case
    for case in json.loads(Path(__file__).with_name("cases.json").read_text(encoding="utf-8"))
}


@nk.equation
def linear(t, x, a=1.0, tau=1.0):
    return -a * x(t - tau)


@nk.equation
def two_delays(t, x, a=1.0, b=1.0, tau1=1.0, tau2=2.0):
    return -a * x(t - tau1) - b * sympy.sin(x(t - tau2))


@nk.equation
def neuron(t, x, a=1.0, b=1.0, tau=1.0):
    return -a * x(t) + b * sympy.tanh(x(t - tau))


@nk.equation
def forced(t, x, a=1.0, b=1.0, w=1.0, tau=1.0):
    return -a * x(t - tau) + b * sympy.cos(w * t)


@nk.equation
def maturing(t, x, b=1.0, d=1.0, tau=1.0):
    return b * sympy.exp(-d * tau) * x(t - tau) - x(t) ** 2


@nk.equation
def pantograph(t, x, a=1.0, q=0.5):
    return -a * x(q * t)


@nk.equation
def neves(t, x, a=1.0):
    return a * x(t) * x(sympy.log(x(t))) / t


def planar(p, t, x, y):
    matrix = torch.stack([p["a11"], p["a12"], p["a21"], p["a22"]]).reshape(2, 2)
    return matrix @ torch.tanh(x + y)


LOGISTIC = nk.systems.logistic, lambda p, t, x, y: p["r"] * x * (1 - p["a"] * y)
DECAY = nk.systems.decay, lambda p, t, x, y: p["a"] * x + p["b"] * y
MACKEY_GLASS = (
    nk.systems.mackey_glass,
    lambda p, t, x, y: p["beta"] * y / (1 + y ** p["n"]) - p["gamma"] * x,
)
FORCED = forced, lambda p, t, x, y: -p["a"] * y + p["b"] * torch.cos(p["w"] * t)
LINEAR = linear, lambda p, t, x, y: -p["a"] * y
MODELS = {
    "logistic": LOGISTIC,
    "decay": DECAY,
    "mackey_glass": MACKEY_GLASS,
    "planar_tanh": (nk.systems.planar_tanh, planar),
    "two_delays": (two_delays, lambda p, t, x, y, z: -p["a"] * y - p["b"] * torch.sin(z)),
    "delay_beyond_span": LOGISTIC,
    "periodic_history": LOGISTIC,
    "jump_at_start": (neuron, lambda p, t, x, y: -p["a"] * x + p["b"] * torch.tanh(y)),
    "forced": FORCED,
    "delay_in_coefficient": (
        maturing,
        lambda p, t, x, y: p["b"] * torch.exp(-p["d"] * p["tau"]) * y - x**2,
    ),
    "forcing_switched_off": FORCED,
    "at_equilibrium": MACKEY_GLASS,
    "zero_solution": DECAY,
    "linear": LINEAR,
    "tiny_delay": LINEAR,
    "proportional_delay": (pantograph, None),
    "state_dependent_delay": (neves, None),
}


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def problem(name, kind):
    """The case's parameters as leaves, and the arguments of `nk.solve`."""
    case, (equation, field) = CASES[name], MODELS[name]
    p = {key: leaf(value) for key, value in case["parameters"].items()}
    if kind == "equation":
        model = equation(**{key: p[key] for key in equation.parameters})
    else:
        model = nk.DDE(lambda *args: field(p, *args), [p[key] for key in p if "tau" in key])
    history = {
        "planar_tanh": [p.get("c1"), p.get("c2")],
        "delay_beyond_span": lambda s: (p["c"] + p["m"] * s)[:, None],
        "periodic_history": lambda s: (p["c"] + p["b"] * torch.sin(p["w"] * s))[:, None],
    }.get(name, [p.get("c", 1.0)])
    return p, {"model": model, "history": history, "t": case["t"], "x0": p.get("x0")}


def relative_error(value, expected):
    expected = torch.tensor(expected, dtype=torch.float64)
    return ((value - expected).abs().max() / expected.abs().max().clamp(min=1)).item()


def errors(name, kind, rows=slice(None), **options):
    """The errors of x, and of its derivatives at the given rows, one backward pass each."""
    case = CASES[name]
    p, arguments = problem(name, kind)
    x = nk.solve(**arguments, **options).x
    jacobian = torch.tensor(
        [
            torch.autograd.grad(entry, list(p.values()), retain_graph=True)
            for entry in x[rows].reshape(-1)
        ],
        dtype=torch.float64,
    )
    worst = 0.0
    for column, key in zip(jacobian.T, p, strict=True):
        expected = torch.tensor(case["dx"][key], dtype=torch.float64)
        error = (column - expected[rows].reshape(-1)).abs().max() / expected.abs().max().clamp(
            min=1
        )
        worst = max(error.item(), worst)
    return relative_error(x.detach(), case["x"]), worst
