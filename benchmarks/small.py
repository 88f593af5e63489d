"""Small solves against jitcdde, for five equations and every way to give the history and the times.

Such a solve takes so little time that the Python around it counts.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import symengine
import torch
from chspy import Anchor
from scipy.interpolate import CubicSpline, interp1d, make_interp_spline

import nddekit as nk

from .peers import Anchors, Jitcdde
from .timing import duration, race, ratio

OUTPUTS = 101
SHIFT = 1e-4  # of each parameter, for central differences
RIPPLE = 0.1  # the size of a function history's sine
SAMPLES = 21  # of a Series
SIZES = np.linspace(1, 0.9, 17).tolist()  # of the delay, which is another at each call
REACH = 1.01  # delays, of past that the peer keeps


@nk.equation
def ikeda(t: Any, x: Any, a: Any = 1.2, mu: Any = 2.5, tau: Any = 1.5) -> Any:
    return -a * x(t) + mu * np.sin(x(t - tau))


class Case(NamedTuple):
    """An equation in both solvers' notation, its constant history and its span."""

    model: Any
    rhs: Callable[..., Any]
    history: list[float]
    span: float


def epidemic(y: Any, t: Any, beta: Any, gamma: Any, tau: Any) -> list[Any]:
    infections = beta * y(0) * y(1, t - tau)
    return [-infections, infections - gamma * y(1), gamma * y(1)]


def mackey_glass(y: Any, t: Any, beta: Any, gamma: Any, n: Any, tau: Any) -> Any:
    return beta * y(0, t - tau) / (1 + y(0, t - tau) ** n) - gamma * y(0)


def logistic(y: Any, t: Any, r: Any, a: Any, tau: Any) -> Any:
    return r * y(0) * (1 - a * y(0, t - tau))


def nicholson(y: Any, t: Any, P: Any, N0: Any, delta: Any, tau: Any) -> Any:
    return P * y(0, t - tau) * symengine.exp(-y(0, t - tau) / N0) - delta * y(0)


def ikeda_rhs(y: Any, t: Any, a: Any, mu: Any, tau: Any) -> Any:
    return -a * y(0) + mu * symengine.sin(y(0, t - tau))


CASES = {
    "logistic": Case(nk.systems.logistic(r=1.2, a=0.9, tau=1.23), logistic, [2.0], 10),
    "Ikeda": Case(ikeda(), ikeda_rhs, [0.5], 10),
    "Nicholson": Case(nk.systems.blowflies(), nicholson, [100.0], 100),
    "epidemic": Case(nk.systems.sir(), epidemic, [0.98, 0.01, 0.01], 100),
    "Mackey-Glass": Case(nk.systems.mackey_glass(), mackey_glass, [1.2], 100),
}


class Forms(NamedTuple):
    """Ways to give one kind of history. Each is called, with a size near 1, at every solve."""

    ours: list[Callable[[float], Any]]
    theirs: Callable[[float], Any]
    exact: Any = None  # if ours has an error of its own
    lead: float = 0.0  # how long before the first output their solve begins


def constants(case: Case, _: Jitcdde) -> Forms:
    """A list, an array, a tensor and, where one number serves, that number."""
    values = case.history
    forms = [values, np.array(values), torch.tensor(values, dtype=torch.float64)]
    forms += values[: len(values) == 1]
    return Forms([lambda _, form=form: form for form in forms], lambda _: values)


@dataclass
class Ripple:
    """A history that is an object."""

    values: list[float]
    height: float
    rate: float

    def __call__(self, s: float) -> list[float]:
        return [value * (1 + self.height * math.sin(self.rate * s)) for value in self.values]


def rippling(case: Case) -> list[Callable[[Any], Any]]:
    """Makers of one history, of any height: with math, NumPy and PyTorch, and as an object."""
    values = case.history
    array = np.array(values)
    tensor = torch.tensor(array)
    rate = 1 / case.model.tau.item()
    return [
        lambda h: lambda s: [value * (1 + h * math.sin(rate * s)) for value in values],
        lambda h: lambda s: array * (1 + h * np.sin(rate * s))[..., None],
        lambda h: lambda s: tensor * (1 + h * torch.sin(rate * s))[..., None],
        lambda h: Ripple(values, h, rate),
    ]


def functions(case: Case, _: Jitcdde) -> Forms:
    """A new function, with a new number in it."""
    forms = [lambda size, make=make: make(RIPPLE * size) for make in rippling(case)]
    return Forms(forms, forms[0])


def learned(case: Case, peer: Jitcdde) -> Forms:
    """The same with a height that gets a gradient, which the peer is spared."""
    height = torch.tensor(RIPPLE, dtype=torch.float64, requires_grad=True)
    in_pytorch = rippling(case)[2]
    return Forms([lambda _: in_pytorch(height)], functions(case, peer).theirs)


def samples(case: Case) -> tuple[np.ndarray, np.ndarray]:
    times = np.linspace(-REACH * case.model.tau.item(), 0, SAMPLES)
    return times, rippling(case)[1](RIPPLE)(times)


def new_series(case: Case, _: Jitcdde) -> Forms:
    """Each kind of Series, from new arrays. The peer has only cubics, and is given their slopes."""
    times, values = samples(case)
    slopes = CubicSpline(times, values)(times, 1)
    kinds = "cubic", "linear", "previous"
    forms = [lambda size, kind=kind: nk.Series(times, size * values, kind) for kind in kinds]

    def anchors(size: float) -> Anchors:
        return Anchors([*map(Anchor, times, size * values, size * slopes)], continued=False)

    return Forms(forms, anchors)


def series(case: Case, peer: Jitcdde) -> Forms:
    """The same, made beforehand."""
    forms = new_series(case, peer)
    made = [make(1) for make in forms.ours]
    anchors = forms.theirs(1)
    return Forms([lambda _, form=form: form for form in made], lambda _: anchors)


def new_solution(case: Case, _: Jitcdde) -> Forms:
    """A solve that is then continued, with gradients through both. The peer just goes on."""
    span = [-case.span / 2, 0]
    exact = nk.solve(case.model, case.history, span, rtol=1e-12)
    forms = [lambda _: nk.solve(case.model, case.history, span)]
    return Forms(forms, lambda _: case.history, exact, -span[0])


def solution(case: Case, peer: Jitcdde) -> Forms:
    """The same earlier solution each time, which both hold fixed."""
    fixed = case._replace(model=case.model.replace().requires_grad_(False))
    (make,), _, exact, lead = new_solution(fixed, peer)
    earlier = make(1)

    @functools.cache
    def anchors(tolerance: float) -> Anchors:
        return peer.anchors(case.model.numbers().values(), case.history, np.array([-lead, 0]))

    return Forms([lambda _: earlier], lambda _: anchors(peer.tolerance), exact)


def tables(case: Case, peer: Jitcdde) -> Forms:
    """Interpolants of the samples, bare and inside new functions. The peer samples the function."""
    times, values = samples(case)
    spline = CubicSpline(times, values)
    bare = spline, make_interp_spline(times, values), interp1d(times, values, axis=0)
    forms = [lambda _, form=form: form for form in bare]
    columns = [*values.T]
    inside = [
        lambda size: lambda s: size * spline(s),
        lambda size: lambda s: [size * np.interp(s, times, column) for column in columns],
    ]
    return Forms([*forms, *inside], functions(case, peer).theirs)


def scanned(case: Case, peer: Jitcdde) -> Forms:
    """What has no tape, being behind a wrapper in C: a function of many times, and one of one."""
    one_time, many_times = rippling(case)[:2]
    forms = [
        lambda size, make=make: functools.lru_cache(0)(make(RIPPLE * size))
        for make in (many_times, one_time)
    ]
    return Forms(forms, functions(case, peer).theirs)


KINDS = {
    "a constant": constants,
    "a new function": functions,
    "a function with a tensor to learn": learned,
    "a `Series`": series,
    "an earlier solution": solution,
    "a `Series` of new values, with its making": new_series,
    "a new earlier solution, with its solve": new_solution,
    "a SciPy interpolant or `np.interp`": tables,
    "a function that must be scanned": scanned,
}


def compare(case: Case, peer: Jitcdde, forms: Forms) -> Iterator[list[tuple[float, float]]]:
    """For a solve, and then for a gradient: our time and our speed-up in each form."""
    times = np.linspace(0, case.span, OUTPUTS)
    their_times = np.append(-forms.lead, times) if forms.lead else times
    tau = case.model.tau.item()
    models = [case.model.replace(tau=size * tau) for size in SIZES]
    centres = [np.array([*model.numbers().values()]) for model in models]
    leaves = [[*model.parameters()] for model in models]
    turns = itertools.cycle(range(len(SIZES)))

    def solve(make: Any, t: Any, i: int) -> torch.Tensor:
        return nk.solve(models[i], make(SIZES[i]), t).x

    def gradient(make: Any, t: Any, i: int) -> None:
        for leaf in leaves[i]:
            leaf.grad = None
        solve(make, t, i).square().sum().backward()

    def peer_solve(i: int, shift: Any = 0) -> np.ndarray:
        return peer(centres[i] + shift, forms.theirs(SIZES[i]), their_times)[-OUTPUTS:]

    def differences(i: int) -> Any:
        steps = np.diag(SHIFT * centres[i])
        loss, *shifted = (np.square(peer_solve(i, shift)).sum() for shift in (0, *steps, *-steps))
        return loss, np.subtract(*np.reshape(shifted, (2, -1))) / (2 * steps.diagonal())

    exact = nk.solve(case.model, forms.exact or forms.ours[0](1.0), times, rtol=1e-12).x
    error = (solve(forms.ours[0], times, 0) - exact).abs().max().item()
    peer.match(lambda: abs(peer_solve(0) - exact.detach().numpy()).max(), error)

    ways = [*itertools.product(forms.ours, (times.tolist(), times, torch.tensor(times)))]
    for ours, theirs in (solve, peer_solve), (gradient, differences):
        works = [*(functools.partial(ours, *way) for way in ways), theirs]
        in_turn = [lambda work=work: work(next(turns)) for work in works]
        *own, rival = race(*in_turn, rounds=15, turn=0.005)
        yield [(time, rival / time) for time in own]


def rows() -> Iterator[list[str]]:
    """For each kind of history, the range over all equations and forms."""
    peers = [
        (case, Jitcdde(case.rhs, len(case.model.numbers()), REACH * case.model.tau.item()))
        for case in CASES.values()
    ]
    for name, kind in KINDS.items():
        cells = [name]
        results = [[*compare(case, peer, kind(case, peer))] for case, peer in peers]
        for work in zip(*results, strict=True):
            times, gains = zip(*itertools.chain(*work), strict=True)
            cells.append(f"{duration(min(times))} to {duration(max(times))}")
            cells.append(f"{ratio(min(gains), 2)} to {ratio(max(gains), 2)}")
        yield cells


HEADER = ["history", "solve", "speed-up", "loss and gradient", "speed-up"]
