"""What people type in an equation's body is right, or is refused with the way to write it."""

import configparser
import contextlib
import copy
import dataclasses
import functools
import math
import numbers
import os
import pickle
import sys
import types

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import sympy
import torch
from pytest import approx

import nddekit as nk
from nddekit.models.vectorised import Vectorised


def end(model, history=1.0, span=1, **options):
    return nk.solve(model, history, [0, span], **options).x[-1].squeeze().tolist()


BRANCHES = [
    lambda t, x, u, a=1.0: 1 if u(t - 1) == 1 else 0,
    lambda t, x, u, a=1.0: 1 if 1.0 != x(t) else 0,  # noqa: SIM300
    lambda t, x, u, a=1.0: 1 if u(t) else 0,
    lambda t, x, u, a=1.0: 0 if not 2 * a else 1,
    lambda t, x, u, a=1.0: 1 if sympy.floor(t) % 2 == 0 else 0,
    lambda t, x, u, a=1.0: 1 if sympy.exp(a) == x(t) else 0,
    lambda t, x, u, a=1.0: 1 if sympy.Integer(1) == a else 0,
    lambda t, x, u, a=1.0: 1 if np.float64(1) == a + 1 else 0,
    lambda t, x, u, a=1.0: 1 if (t > 1) & (t < 2) else 0,
    lambda t, x, u, a=1.0: 1 if 1 < t < 2 else 0,
    lambda t, x, u, a=1.0: 1 if u(t) in (1, 2) else 0,
    lambda t, x, u, a=1.0: 1 if u(t) in {1, 2} else 0,
    lambda t, x, u, a=1.0: 1 if a not in range(3) else 0,
    lambda t, x, u, a=1.0: {0: 1.0, 1: 2.0}.get(u(t), 0),
    lambda t, x, u, a=1.0: {0: 1.0, 1: 2.0}[a],
    lambda t, x, u, a=1.0: u(t) and x(t),
    lambda t, x, u, a=1.0: a or 1,
    lambda t, x, u, a=1.0: float(bool(x(t))),
    lambda t, x, u, a=1.0: int(t > 1),
    lambda t, x, u, a=1.0: 1 if any([x(t), u(t)]) else 0,
    lambda t, x, u, a=1.0: np.max([x(t), u(t)]),
]


@pytest.mark.parametrize("body", BRANCHES)
def test_a_python_branch_is_refused(body):
    with pytest.raises(TypeError, match=r"np\.where"):
        nk.equation(inputs=["u"])(body)


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (lambda t, x: int(t), "np.floor"),
        (lambda t, x: round(x(t)), "np.floor"),
        (lambda t, x: [1, 2][t], "np.where"),
        (lambda t, x: 1 if x else 0, r"x\(t\)"),
        (lambda t, x: np.exp(x), r"x\(t\)"),
        (lambda t, x: np.mean(x(t - 1)), "shapes="),
        (lambda t, x, a=(1, 2): np.sum(a * x(t)), "shapes="),
        (lambda t, x: np.roll(x(t), 1), "shapes="),
        (lambda t, x: np.max(x(t)), "shapes="),
        (lambda t, x: np.add.reduce(x(t)), "shapes="),
        (lambda t, x: x(t).mean(), "shapes="),
        (lambda t, x: sum(x(t)), "shapes="),
        (lambda t, x: x(t)[0], "shapes="),
        (lambda t, x, W=1.0: W @ x(t), "shapes="),
        (lambda t, x: np.eye(2) @ x(t), "shapes="),
        (lambda t, x: np.ones(2) * x(t), "shapes="),
        (lambda t, x: scipy.special.j0(x(t)), "cannot hold the function j0"),
        (lambda t, x, n=3: sum(x(t - k) for k in range(n)), "plain number"),
        (lambda t, x: np.random.default_rng().normal() - x(t - 1), "noise="),
        (lambda t, x: 1j * x(t - 1), "z = u \\+ i v"),
        (lambda t, x: np.exp(1j * t), "z = u \\+ i v"),
        (lambda t, x: -x(t - 1).diff(t, 2), r"return v\(t\), -x"),
        (lambda t, x: sympy.Eq(x(t).diff(t, 2), -x(t - 1)), r"return v\(t\), -x"),
    ],
)
def test_a_refusal_says_how_to_write_it(body, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        nk.equation(body)


def test_complex_values_are_shown_the_real_form():
    with pytest.raises(TypeError, match=r"z = u \+ i v"):
        nk.systems.decay(a=1j)
    with pytest.raises(TypeError, match=r"z = u \+ i v"):
        end(nk.systems.decay(), history=[1 + 1j])


def test_sympy_is_as_it_was_after_a_refusal():
    with pytest.raises(TypeError):
        nk.equation(lambda t, x: 1 if x(t) == 1 else 0)
    a = sympy.Symbol("a")
    assert (a == 1) is False and a and a in {a} and (a**2).exp == 2
    with pytest.raises(TypeError):
        np.exp(a)


@pytest.mark.parametrize(
    ("body", "area"),
    [
        (lambda t, x, u: 3 * (t < 1.5), 4.5),
        (lambda t, x, u: (t >= 1) * (t < 3) - (t > 3) / 2, 1.5),
        (lambda t, x, u: 1 - ((t < 1) | (t > 2)), 1),
        (lambda t, x, u: t > 1, 3),
        (lambda t, x, u: np.float64(2) * (u(t) == 1), 2),
        (lambda t, x, u: sympy.Piecewise((1, u(t) != 1), (0, True)), 3),
        (lambda t, x, u: np.where(u(t), 5, 1), 16),
        (lambda t, x, u: np.select([t < 1, t < 2], [1, 10], 100), 211),
        (lambda t, x, u: np.interp(t, [1, 2, 3], [1, 3, 0]), 4.5),
        (lambda t, x, u: t % 1.5, 2.75),
        (lambda t, x, u: np.floor(t) + np.ceil(t) + t // 2, 18),
        (lambda t, x, u: np.floor(-t) + np.trunc(1.5 - t), -11.5),
        (lambda t, x, u: np.fmod(-t, 3) + sympy.frac(t), -3),
        (lambda t, x, u: np.floor(t) % 2 == 0, 2),
        (lambda t, x, u: np.floor(u(t) / 2), 2),
        (lambda t, x, u: 1 / (1 + np.floor(x(t))), 2 + 1 / 3),
        (lambda t, x, u: np.clip(t, 1, 2), 6.5),
        (lambda t, x, u: np.mean([t, 3 * t]), 16),
        (lambda t, x, u: np.exp(np.array([t, 0 * t + sympy.log(t**2 + 1)]))[1], 4 + 64 / 3),
        (lambda t, x, u: np.log(np.exp(np.array([t**2, t]))).sum(), 8 + 64 / 3),
    ],
)
def test_conditions_and_numpy_in_a_body(body, area):
    inputs = {"u": nk.Series([0, 1, 2, 4], [0, 1, 2, 2], "previous")}
    assert end(nk.equation(inputs=["u"])(body)(), 0.0, 4, inputs=inputs) == approx(area)


UFUNCS = """exp expm1 exp2 log log1p log2 log10 sqrt cbrt square reciprocal sin cos tan arcsin
arccos arctan sinh cosh tanh arcsinh arctanh abs fabs sign deg2rad rad2deg sinc"""
OF_TWO = "arctan2 hypot power maximum minimum logaddexp heaviside copysign"
SPECIAL = "erf gamma gammaln expit logit ndtr"
IN_SYMPY = """exp log sqrt sin cos tan asin acos atan sinh cosh tanh asinh atanh erf erfc gamma
loggamma factorial cot sec csc coth sech csch acot asech acsch Abs"""
FUNCTIONS = {
    **{f"np.{name}": getattr(np, name) for name in UFUNCS.split()},
    **{
        f"np.{name}": lambda y, name=name: getattr(np, name)(y, 1 - y**2) for name in OF_TWO.split()
    },
    **{name: getattr(scipy.special, name) for name in SPECIAL.split()},
    **{f"sympy.{name}": getattr(sympy, name) for name in IN_SYMPY.split()},
    "np.arccosh": lambda y: np.arccosh(1 + y),
    "sympy.acosh": lambda y: sympy.acosh(1 + y),
    "sympy.atan2": lambda y: sympy.atan2(y, -2),
    "inverses beyond 1": lambda y: sympy.asec(1 + y) + sympy.acsc(2 + y) + sympy.acoth(3 + y),
    "gamma below 0": lambda y: sympy.gamma(y - 1) + sympy.gamma(y - 2),
    "cbrt below 0": lambda y: np.cbrt(-y),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_listed_function_with_its_gradient(name, gradient):
    """Until the delay has passed, x' is the constant f(a c), where c is the history."""
    f = FUNCTIONS[name]
    model = nk.equation(lambda t, x, a=0.8: f(a * x(t - 2)))(a=0.8)
    c = torch.tensor([0.5], dtype=torch.float64, requires_grad=True)
    x = nk.solve(model, c, [0, 1], gradient=gradient, method="euler", dt=1).x[-1]
    x.backward()
    slope = (float(f(0.4 + 1e-6)) - float(f(0.4 - 1e-6))) / 2e-6
    assert x.item() == approx(0.5 + float(f(0.4)), rel=1e-12)
    assert [model.a.grad, c.grad] == approx([0.5 * slope, 1 + 0.8 * slope], rel=1e-7, abs=1e-9)


@nk.equation
def raised(t, x, n=2.0):
    return x(t - 2) ** n


@pytest.mark.parametrize("n", [-2, 0, 0.5, 1, 2, 7, 7 + 1e-9, 10, 64, 65])
def test_an_exponent_that_is_a_parameter_may_be_whole_or_not(n):
    model = raised(n=n)
    c = torch.tensor([1.1], dtype=torch.float64, requires_grad=True)
    x = nk.solve(model, c, [0, 1]).x[-1]
    x.backward()
    exact = [1.1 + 1.1**n, 1 + n * 1.1 ** (n - 1), 1.1**n * math.log(1.1)]
    assert [x.item(), c.grad.item(), model.n.grad.item()] == approx(exact, rel=1e-12)
    if n == int(n):
        assert end(model, -1.1) == approx(-1.1 + (-1.1) ** n, rel=1e-12)


@pytest.mark.parametrize(
    ("typed", "usual"),
    [
        (lambda y, K: 1 / (1 + (K / y) ** 2), lambda y, K: y**2 / (y**2 + K**2)),
        (lambda y, K: 1 / (1 + K / y), lambda y, K: y / (y + K)),
        (
            lambda y, K: 1 / (1 + (K / y) ** (K / 2)),
            lambda y, K: y ** (K / 2) / (y ** (K / 2) + K ** (K / 2)),
        ),
        (lambda y, K: (1 + K * y**-3) ** -1, lambda y, K: y**3 / (y**3 + K)),
    ],
)
def test_a_hill_function_that_divides_by_zero(typed, usual, gradient):
    def solved(hill):
        model = nk.equation(lambda t, x, K=2.0, tau=1.0: 0.5 + hill(x(t - tau), K) - x(t))()
        c = torch.zeros(1, dtype=torch.float64, requires_grad=True)
        x = nk.solve(model, c, [0, 3], gradient=gradient).x[-1]
        return [x.item(), *(g.item() for g in torch.autograd.grad(x, [model.K, model.tau, c]))]

    assert solved(typed) == approx(solved(usual), rel=1e-5)


@pytest.mark.parametrize(
    "rate",
    [
        lambda y, k: 1 / (1 + np.exp(1000 * k + y)),
        lambda y, k: np.sqrt(np.maximum(k * y - 1, 0)),
        lambda y, k: np.exp(-k / y),
    ],
)
def test_a_term_that_is_flat_has_no_slope(rate):
    model = nk.equation(lambda t, x, k=1.0: k + rate(x(t - 2), k))()
    nk.solve(model, 0.0, [0, 1]).x[-1].backward()
    assert model.k.grad == approx(1)


@pytest.mark.parametrize(
    "rate",
    [lambda y: y**-2, sympy.log, lambda y: np.sqrt(y - 1), lambda y: np.maximum(np.log(y - 1), 0)],
)
def test_what_is_undefined_stops_the_solve(rate):
    with pytest.raises(nk.SolveError):
        end(nk.equation(lambda t, x: rate(x(t - 1)))(), 0.0)


def test_vectorised_expressions_and_their_slopes():
    t, a = sympy.symbols("t a", real=True)
    y = sympy.Function("x", real=True)(t - a)
    f = Vectorised([a * sympy.Heaviside(y), sympy.Mod(y, a), 2], [y, a], by=[a])
    for twin in (f, pickle.loads(pickle.dumps(f))):
        values, slopes = twin.with_slopes([[[-1.0, 3.0], [7.0, 2.0]]])
        assert values.tolist() == [[[0, 2, 2], [2, 1, 2]]]
        assert slopes[..., 0].tolist() == [[[0, 1, 0], [1, -3, 0]]]


def random_expression(random, leaves, depth):
    if depth == 0:
        return leaves[random.integers(len(leaves))] * round(random.uniform(-2, 2), 2)
    a, b, c = (random_expression(random, leaves, depth - 1) for _ in range(3))
    makers = [
        lambda: a + b - c / 3,
        lambda: a * b * c,
        lambda: a / (1 + b**2),
        lambda: (2 + sympy.sin(a)) ** b,
        lambda: sympy.tanh(a) ** 3 - sympy.sqrt(1 + b**2),
        lambda: sympy.atan2(a, b),
        lambda: sympy.Piecewise((a, b > c), (c, True)),
    ]
    return makers[random.integers(len(makers))]()


@pytest.mark.parametrize("seed", range(8))
def test_random_expressions_agree_with_sympy(seed):
    random = np.random.default_rng(seed)
    variables = sympy.symbols("a b c", real=True)
    e = random_expression(random, variables, 2)
    point = random.normal(size=3)
    values, slopes = Vectorised([e], variables).with_slopes(point)
    at = dict(zip(variables, point, strict=True))
    expected = [float(part.subs(at)) for part in (e, *(e.diff(v) for v in variables))]
    assert [*values, *slopes[0]] == approx(expected, rel=1e-10)


# What a body takes from outside its arguments. With the history 1, x' = -k x(t - 1) gives 1 - k.
RATE = 1.0


def rate_by_helper():
    return RATE


@dataclasses.dataclass(slots=True)
class Slotted:
    k: float


class Settings:
    scale = 1.0

    def __init__(self):
        self.inner = {"k": [1.0]}

    @property
    def k(self):
        return self.scale * self.inner["k"][0]


def setting(index):
    return lambda holder: holder.__setitem__(index, 0.25)


def assigning(name):
    return lambda holder: setattr(holder, name, 0.25)


def module_with_k():
    module = types.ModuleType("settings")
    module.k = 1.0
    return module


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: {"k": 1.0}, lambda held: held["k"], setting("k")),
        (dict, lambda held: held.get("k", 1.0), setting("k")),
        (lambda: [2.0, 1.0], lambda held: held[1], setting(1)),
        (lambda: np.ones((2, 2)), lambda held: held[1, 0], setting(1)),
        (
            lambda: scipy.sparse.csr_array([[1.0]]),
            lambda held: held.toarray()[0, 0],
            setting((0, 0)),
        ),
        (lambda: torch.ones(2), lambda held: held[0].item(), setting(0)),
        (lambda: types.SimpleNamespace(k=1.0), lambda held: held.k, assigning("k")),
        (lambda: Slotted(1.0), lambda held: held.k, assigning("k")),
        (Settings, lambda held: held.k, assigning("scale")),
        (Settings, lambda held: held.k, lambda held: setting(0)(held.inner["k"])),
        (lambda: type("Own", (), {"k": 1.0}), lambda held: held.k, assigning("k")),
        (module_with_k, lambda held: held.k, assigning("k")),
        (
            lambda: functools.partial(np.sum, np.ones(1)),
            lambda f: f(),
            lambda f: f.args[0].fill(0.25),
        ),
    ],
)
def test_a_change_inside_a_captured_object_is_followed(make, read, change):
    held = make()
    equation = nk.equation(lambda t, x: -read(held) * x(t - 1))
    before = equation()
    assert end(before) == approx(0)
    change(held)
    assert end(before) == end(equation()) == approx(0.75)
    assert "0.25" in repr(equation)


def test_a_changed_global_or_closure_is_followed(monkeypatch):
    k = 1.0
    model = nk.equation(lambda t, x: -k * rate_by_helper() * x(t - 1))()
    copied = copy.deepcopy(model)
    pickled = pickle.dumps(model)
    monkeypatch.setattr(sys.modules[__name__], "RATE", 0.5)
    assert end(model) == approx(0.5)
    k = 0.5
    assert end(model) == end(copied) == end(model.replace()) == approx(0.75)
    assert end(pickle.loads(pickle.dumps(model))) == approx(0.75)
    assert end(pickle.loads(pickled)) == approx(0)
    k = "something else"
    with pytest.raises(ValueError, match="takes k from outside"):
        end(model)


@pytest.mark.parametrize(
    "body",
    [
        lambda t, x: eval("CAPACITY"),
        lambda t, x: eval(globals()["FORMULA"]),
        lambda t, x: globals()["CAPACITY"],
        lambda t, x: globals()["capacity".upper()],
        lambda t, x: float(os.environ["CAPACITY"]),
        lambda t, x: float(os.getenv("CAPACITY")),
    ],
)
def test_a_change_to_what_is_found_by_its_name_is_followed(body, monkeypatch):
    monkeypatch.setitem(globals(), "FORMULA", "1 * CAPACITY")
    model = None
    for value in (2.0, 3.0):
        monkeypatch.setitem(globals(), "CAPACITY", value)
        monkeypatch.setenv("CAPACITY", str(value))
        model = model or nk.equation(body)()
        assert end(model, 0.0) == approx(value)


def caught(u):
    try:
        return 1.0 if u > 0 else 2.0
    except Exception:
        return 0.0


def matched(u, kind=float):
    match u:
        case kind():
            return u
    return 0.0


def suppressed(u):
    with contextlib.suppress(TypeError):
        return math.exp(u)
    return 0.0


@pytest.mark.parametrize(
    ("helper", "cause"),
    [
        (lambda u: u if isinstance(u, float) else 0, "is a number"),
        (lambda u: u if isinstance(u, numbers.Real) else 0, "is a number"),
        (lambda u: u if type(u) is float else 0, "is a number"),
        (lambda u: u if np.isscalar(u) else 0, "is a number"),
        (lambda u: u if torch.is_tensor(u) else 0, "is a number"),
        (lambda u: u if isinstance(u, torch.Tensor) else 0, "is a number"),
        (lambda u: u if hasattr(u, "dtype") else 0, "is a number"),
        (lambda u: getattr(u, "real", 0), "is a number"),
        (matched, "is a number"),
        (lambda u: matched(u, numbers.Real), "is a number"),
        (caught, "Take out the `try`"),
        (suppressed, "Take out the `try`"),
    ],
)
def test_a_body_that_tells_symbols_from_numbers_is_refused(helper, cause):
    for body in (lambda t, x: helper(t), lambda t, x: helper(2 * x(t - 1))):
        with pytest.raises(TypeError, match=cause):
            nk.equation(body)
    assert "isinstance" not in globals()
    assert "__getattribute__" not in vars(sympy.Basic)


def test_other_type_tests_and_errors_are_left_alone():
    settings = {}

    def body(t, x):
        try:
            rate = settings["rate"]
        except KeyError:
            rate = matched(getattr(settings, "rate", 2.0))
        if torch.is_tensor(rate) or not hasattr(rate, "real") or hasattr(t, "__len__"):
            return 0
        return rate if isinstance(rate, float) and not isinstance(x(t), list) else 0

    assert end(nk.equation(body)(), 0.0) == approx(2)


def test_a_gradient_belongs_to_the_solve_before_a_change():
    k = 2.0
    model = nk.equation(lambda t, x, a=1.0: -k * a * x(t - 1))()
    x = nk.solve(model, 1.0, [0, 1]).x[-1]
    k = 5.0
    assert end(model) == approx(-4)
    x.backward()
    assert model.a.grad == approx(-2)


def test_equations_made_in_a_loop_keep_their_own_values():
    rates = {"scale": 1.0}
    models = []
    for k in (0.25, 0.5):
        models.append(nk.equation(lambda t, x: -k * rates["scale"] * x(t - 1))())  # noqa: B023
    for k in range(2):  # noqa: B007
        assert [end(model) for model in models] == approx([0.75, 0.5])
    rates["scale"] = 2.0
    with pytest.raises(ValueError, match="k no longer has the value"):
        end(models[0])


def test_a_change_inside_a_loop_variable_is_followed():
    for rates in [{"k": 1.0}]:
        model = nk.equation(lambda t, x: -rates["k"] * x(t - 1))()  # noqa: B023
        rates["k"] = 0.25
        assert end(model) == approx(0.75)


def test_a_function_that_is_read_twice_gives_two_equations():
    rates = {}

    def decay(t, x):
        return -rates["k"] * x(t - 1)

    models = []
    while len(models) < 3:
        rates["k"] = len(models)
        models.append(nk.equation(decay)())
    assert [end(model) for model in models] == approx([1, 0, -1])


def test_a_captured_tensor_cannot_lose_its_gradient():
    k = torch.tensor(math.pi, requires_grad=True)
    for body in (lambda t, x: -k * x(t - 1), lambda t, x: x(t - k)):
        with pytest.raises(TypeError, match="make it a parameter"):
            nk.equation(body)
    assert end(nk.equation(lambda t, x: -k.item() * x(t - 1))()) == approx(1 - math.pi)


def test_a_changed_setting_in_a_config_parser_is_followed():
    parser = configparser.ConfigParser()
    parser["growth"] = {"rate": "1"}
    section = parser["growth"]
    model = nk.equation(lambda t, x: section.getfloat("rate"))()
    assert end(model, 0.0) == approx(1)
    parser.set("growth", "rate", "2")
    assert end(model, 0.0) == approx(2)


@pytest.mark.parametrize("tau", [0.0, 0.3, 1.0])
def test_sinc_has_its_gradient_where_its_argument_passes_zero(tau, gradient):
    model = nk.equation(lambda t, x, tau=1.0: np.sinc(t - tau))(tau=tau)
    x = nk.solve(model, 0.0, [0, 3.3], gradient=gradient).x[-1]
    x.backward()
    ends = np.array([3.3 - tau, tau])
    assert x.item() == approx(scipy.special.sici(np.pi * ends)[0].sum() / np.pi, rel=1e-6)
    assert model.tau.grad.item() == approx(np.sinc(tau) - np.sinc(3.3 - tau), rel=1e-5)


def test_sinc_has_a_slope_at_an_equilibrium_at_zero():
    model = nk.equation(lambda t, x, tau=1.0: np.sinc(x(t)) - 1 - x(t - tau))()
    assert float(nk.stability.critical_delay(model, near=0)) == approx(np.pi / 2)
