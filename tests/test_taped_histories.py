"""History functions that are followed from a tape, and what is kept from one solve to the next."""

import dataclasses
import enum
import functools
import gc
import math
import types
import weakref

import numpy as np
import pytest
import torch
from pytest import approx
from reference import leaf
from scipy import integrate, interpolate

import nddekit as nk
from nddekit.models.pieces import evaluate
from nddekit.solver import history as histories
from nddekit.solver.functions import over_times
from nddekit.solver.history import History


@pytest.fixture
def scans(monkeypatch):
    """The stretches that have been scanned."""
    seen = []
    find_knots = histories.find_knots

    def noting(function, first, last, *more):
        seen.append((first, last))
        return find_knots(function, first, last, *more)

    monkeypatch.setattr(histories, "find_knots", noting)
    return seen


def area(history, tau=1.0, t0=0.0):
    """The integral of the history over one delay."""
    model = nk.systems.decay(a=0.0, b=1.0, tau=tau)
    return nk.solve(model, history, [t0, t0 + tau], x0=0.0).x[-1].sum()


def assert_followed(function, t0=0.0, reach=2.0):
    past = History(function, t0, 1e-7).past(reach).tensors()
    s = torch.from_numpy(t0 - reach * np.random.default_rng(0).uniform(size=2000))
    truth = over_times(function, t0, "cpu")
    expected = truth(s)
    assert (past.coef.dtype, past.coef.shape[2:]) == (expected.dtype, expected.shape[1:])
    bound = (1e-8 + 10 * torch.finfo(expected.dtype).eps) * expected.abs().max()
    assert (evaluate(past.table, past.coef, s) - expected).abs().max() <= bound
    assert (past.start - truth(s.new_tensor([t0]))[0]).abs().max() <= bound


def spellings(a, n):
    row = np.array([a, 2.0])
    tensor = torch.tensor(row)
    table = {"a": a}
    space = types.SimpleNamespace(a=a)

    def branches(s, scale=a):
        if s < -1.5:
            return scale
        return math.exp(s) if s < -a or a > 0.5 else -s

    return [
        math.cos,
        branches,
        functools.partial(branches, scale=2 * a),
        lambda s: [a, math.sin(a * s)] * n,
        lambda s: sum(math.cos(k * s) / (1 + k) for k in range(n)),
        lambda s: row[n - 2] * math.tanh(20 * (s + a)) + table["a"] * space.a,
        lambda s: max(0, 1 - abs(s + a) / 0.1) + float(s > -a) + min(s, -1),
        lambda s: row * np.cosh(s)[:, None] / np.sqrt(3 + s)[..., None],
        lambda s: np.stack([np.tan(a * s), np.sinh(s), np.log(4 + s) ** a, 2**s], axis=-1),
        lambda s: np.array([np.floor(s / a), np.ceil(s), s % a, np.sign(s + a)]).T,
        lambda s: np.column_stack([np.heaviside(s + a, 0.5), np.full_like(s, a), s**n]),
        lambda s: np.where((s > -1) & (s <= -a) | (s < -1.9), s, np.clip(s, -1.5, np.inf)),
        lambda s: np.array([np.maximum(s, -a), np.minimum(s, -a), s >= -a], dtype=float),
        lambda s: tensor * torch.sigmoid(9 * (s + a)).unsqueeze(-1) + torch.ones(2),
        lambda s: torch.stack([(s + a).relu(), s.clamp(max=-a), (s > -a).double()], dim=1),
        lambda s: (tensor * s[:, None]).sin().sum(-1).reshape(-1, 1, 1),
        lambda s: torch.cat([s.view(-1, 1), torch.sum(tensor) * s[:, None] ** 3], -1),
        lambda s: torch.where(s > -a, 2.0, 3.0),
    ]


@pytest.mark.parametrize("index", range(len(spellings(1.0, 2))))
def test_a_new_function_with_other_numbers_needs_no_scan(index, scans):
    for a, n in (0.3, 2), (0.7, 2), (0.41, 3):
        assert_followed(spellings(a, n)[index])
    assert not scans


def random_formula(rng, depth):
    if not depth:
        return rng.choice(["s", "s", "a", "b", "(s + a)"])
    x, y = random_formula(rng, depth - 1), random_formula(rng, rng.integers(depth))
    forms = [f"({x} {sign} {y})" for sign in "+-*"]
    forms += [f"np.{name}(3 * {x})" for name in ("sin", "tanh", "abs", "floor")]
    forms += [f"np.exp(-30 * {x} ** 2)", f"({x} / (b + {y} ** 2))", f"(b + {x} ** 2) ** a"]
    return rng.choice([*forms, f"np.where({x} > a - 1, {y}, b)", f"np.log(b + abs({x}))"])


@pytest.mark.parametrize("seed", range(4))
def test_random_formulas_are_followed(seed):
    rng = np.random.default_rng(seed)
    for _ in range(15):
        make = eval(f"lambda a, b: lambda s: s + {random_formula(rng, 3)}")
        for _ in range(2):
            assert_followed(make(*rng.uniform(0.1, 1, 2).tolist()))


@pytest.mark.parametrize("t0", [0.0, 1000.0])
def test_no_bump_hides_from_a_tape_that_was_made_without_it(t0, scans):
    def bumps(height, c, w):
        return [
            lambda s: 1 + height * math.exp(-(((s - c) / w) ** 2)) / math.sqrt(math.pi),
            lambda s: 1 + height * (np.tanh((s - c) / w) - np.tanh((s - c) / w - 1)) / 2,
            lambda s: 1 + height * (torch.sigmoid((s - c) / w) - torch.sigmoid((s - c) / w - 1)),
            lambda s: 1 + height * 2 / math.pi / (1 + ((s - c) / w) ** 2) ** 2,
            lambda s: 1 + height * ((s - c - 1) ** 2 < 1) * ((s - c - w + 1) ** 2 < 1),
        ]

    rng = np.random.default_rng(0)
    for bump in bumps(0.0, t0 - 0.5, 1.0):
        assert area(bump, t0=t0).item() == approx(1)
    for w in 1e-3, 1e-5:
        for bump in bumps(1 / w, t0 - rng.uniform(0.1, 0.9), w):
            assert area(bump, t0=t0).item() == approx(2, abs=1e-5)
    assert not scans


def test_what_a_tape_would_get_wrong_is_scanned():
    def overlapping(a):  # in NumPy the sum of two truths is a truth
        return lambda s: 1.0 * ((s < a) + (s > -0.5)).astype(float)

    def aliased(s):
        x = y = 1 * s[:, None]
        x += 1
        return y

    assert area(overlapping(-0.75)).item() == approx(0.75)
    assert area(overlapping(-0.25)).item() == approx(1)
    assert area(aliased).item() == approx(0.5)


def test_a_series_that_is_changed_in_place_is_read_afresh():
    series = nk.Series([-1, 0], [1.0, 1.0])
    first = nk.solve(nk.systems.decay(a=0.0, b=1.0, tau=1.0), series, [0, 0.5], x0=0.0)
    series.values.numpy()[:] = 1, 3
    assert area(series).item() == approx(2)
    series.kind = "previous"
    assert area(series).item() == approx(1)
    series.times[0] = -2
    series.kind = "linear"
    assert area(series).item() == approx(2.5)
    rest = nk.solve(nk.systems.decay(a=0.0, b=1.0, tau=1.0), first, [0.5, 1])
    assert rest.x[-1].item() == approx(1)


def test_an_earlier_solution_serves_many_backward_passes_and_is_then_freed():
    c = leaf(2.0)
    earlier = nk.solve(nk.systems.decay(a=0.0, b=0.0), c, [-5, 0])
    with torch.no_grad():
        assert area(earlier).item() == approx(2)
    for tau in 1.0, 1.0, 0.95, 3.0:
        assert torch.autograd.grad(area(earlier, tau), c)[0].item() == approx(tau)
    run = weakref.ref(earlier.run)
    del earlier
    gc.collect()
    assert run() is None


@dataclasses.dataclass
class Ramp:
    slope: float
    rising: np.bool_ | bool = True

    def level(self, s):
        return self.slope * s if self.rising else 0 * s

    def __call__(self, s):
        return 1 + self.level(s)


class Wave(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.height = torch.nn.Parameter(leaf(2.0))

    def forward(self, s):
        return self.height * torch.cos(s)


def test_the_attributes_of_objects_are_read_at_each_solve(scans):
    ramp = Ramp(1.0)
    forms = ramp, ramp.__call__, lambda s: ramp(s), lambda s: 1 + ramp.level(s)
    for ramp.slope, ramp.rising, expected in (1.0, True, 0.5), (4.0, True, -1), (4.0, False, 1):
        assert [area(form).item() for form in forms] == approx([expected] * len(forms))
    assert not scans
    for ramp.rising, expected in (np.True_, -1), (np.False_, 1):
        assert area(ramp).item() == approx(expected)


def test_an_attribute_that_only_a_helper_names_is_not_missed():
    ramp = Ramp(1.0)

    def helper(given, s):
        return given.slope * s

    for ramp.slope in 1.0, 4.0:
        assert area(lambda s: ramp.rising * helper(ramp, s)).item() == approx(-ramp.slope / 2)


def test_a_module_needs_no_scan_until_it_has_a_hook(scans):
    wave = Wave()
    area(wave).backward()
    assert wave.height.grad.item() == approx(math.sin(1))
    assert not scans
    wave.register_forward_hook(lambda module, given, x: 3 * x)
    assert area(wave).item() == approx(6 * math.sin(1))


def test_gradients_reach_the_tensors_in_a_taped_function(scans):
    def history(s):
        a, b = p
        smooth = a * torch.sin(b * s) - torch.cos(s * c) / (b + s**2) + (a - s) ** c
        smooth = smooth * torch.sigmoid(a * s + c)
        return torch.where(s > -0.5, smooth, torch.tanh(a * s) * (b * s).exp() + (c - s).log())

    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(30))
    for values in [0.5, 2.0], [1.5, 0.3]:
        leaves = p, root = leaf(values), leaf(1.2)
        c = root**2
        integral = sum(weights @ history(middle + nodes / 4) / 4 for middle in (-0.75, -0.25))
        expected = torch.autograd.grad(integral + history(nodes[:1] * 0), leaves, retain_graph=True)
        x = nk.solve(nk.systems.decay(a=0.0, b=1.0, tau=1.0), history, [0, 1]).x[-1]
        for ours, theirs in zip(torch.autograd.grad(x, leaves), expected, strict=True):
            assert ours.tolist() == approx(theirs.tolist(), rel=1e-6)
    assert not scans


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("plain", [float, lambda b: b.item(), lambda b: math.fabs(b)])
def test_a_tensor_that_is_used_as_a_number_gets_no_gradient_that_way(plain):
    b = leaf(3.0)
    area(lambda s: b * plain(b) + 0 * s).backward()
    assert b.grad.item() == approx(3)


@pytest.mark.parametrize("options", [{}, {"compiled": False}, {"gradient": "backprop"}])
def test_a_field_learns_a_float32_number_in_its_history(options, scans):
    w = torch.tensor(0.3, requires_grad=True)
    field = nk.DDE(lambda t, x, y: y, 1.0)
    x = nk.solve(field, lambda s: torch.cos(1.1 * w * s), [0, 1], **options).x[-1]
    x.backward()
    by_w = 1.1 * (math.cos(0.33) / 0.33 - math.sin(0.33) / 0.33**2)
    assert [x.item(), w.grad.item()] == approx([1 + math.sin(0.33) / 0.33, by_w], rel=1e-5)
    assert not scans


def test_a_choice_by_identity_is_made_afresh():
    Mode = enum.Enum("Mode", "LOW HIGH")
    for mode in Mode:
        x = area(lambda s, mode=mode: 2 + 0 * s if mode is Mode.HIGH else 1 + 0 * s)
        assert x.item() == approx(mode.value)


def test_a_past_that_is_handed_out_is_not_the_one_that_is_kept():
    def history(s):
        return np.arctan(s)

    histories.plain_past(history, 1, 0.0, 1.0, 1e-7).table[:] = np.nan
    assert area(history).item() == approx(math.log(2) / 2 - math.pi / 4)


KNOTS = np.array([-1.3, -0.9, -0.61, -0.6001, -0.6, -0.5999, -0.2, 0.0])
HEIGHTS = np.array([1.0, 0.5, 1.0, 1.0, 1.4, 1.0, 2.0, 1.5])
INTERPOLANTS = [
    interpolate.CubicSpline,
    interpolate.PchipInterpolator,
    interpolate.make_interp_spline,
    interpolate.InterpolatedUnivariateSpline,
    lambda x, y: interpolate.PPoly([y[1:], y[:-1]], x),
    lambda x, y: interpolate.interp1d(x[2:], y[2:], bounds_error=False, fill_value=3.0),
    *(functools.partial(interpolate.interp1d, kind=kind) for kind in ("previous", "quadratic")),
    lambda x, y: functools.partial(np.interp, xp=x[2:], fp=y[2:], left=3.0),
    lambda x, y: lambda s: np.interp(s, x, y),
]


@pytest.mark.parametrize("make", INTERPOLANTS)
def test_a_table_is_read_piece_by_piece_and_afresh(make, scans):
    for heights in HEIGHTS, HEIGHTS[::-1]:
        table = make(KNOTS, heights)
        for history, shift in (table, 0), (lambda s, f=table: s * f(s - 0.05) / 2 + f(s), 0.05):
            points = np.append(KNOTS[1:-1], KNOTS[1:-1] + shift)
            expected, _ = integrate.quad(history, -1, 0, points=points, limit=200)
            found = area(history)
            assert found.item() == approx(expected, rel=1e-9)
    assert not scans


def test_the_jumps_of_a_table_reach_the_gradient_of_the_delay(scans):
    model = nk.systems.decay(a=0.0, b=1.0, tau=1.0)
    stairs = interpolate.interp1d([-2, -0.7, 0], [1.0, 4.0, 4.0], "previous")
    nk.solve(model, stairs, [0, 0.5]).x[-1].backward()
    assert model.tau.grad.item() == approx(1 - 4)
    assert not scans


def test_tables_of_several_states_that_change_in_place(scans):
    times = np.linspace(-20, 0, 2001)
    first, second = 1 + times, np.ones(2001)
    across = interpolate.interp1d([-1, 0], [[0.0, 1.0], [1.0, 1.0]], copy=False)
    model = nk.equation(lambda t, x, y: (x(t - 1), y(t - 1)))()

    def listed(s):
        return [np.interp(s, times, first), np.interp(s, times, second)]

    for height in 1.0, 3.0:
        second[:] = across.y[1] = height
        for history in listed, across:
            assert nk.solve(model, history, [0, 1], x0=0.0).x[-1].tolist() == approx([0.5, height])
    assert not scans


def test_what_is_no_polynomial_of_its_tables_is_scanned(scans):
    line = interpolate.interp1d([-2, 0], [-2.0, 0.0])
    wave = interpolate.PPoly([[1.0], [0.0]], [0, 0.25], "periodic")
    areas = [area(f).item() for f in (lambda s: np.exp(line(s)), lambda s: line(2 * s), wave)]
    assert areas == approx([1 - 1 / math.e, -1, 0.125])
    assert len(scans) == 3


def test_a_dense_table_does_not_set_the_steps():
    times = np.linspace(-1, 0, 200_001)
    values = np.cos(times)
    model = nk.systems.decay(a=0.0, b=1.0, tau=1.0)
    solution = nk.solve(model, lambda s: np.interp(s, times, values), [0, 1])
    assert solution.x[-1].item() == approx(1 + math.sin(1))
    assert solution.steps < 100
