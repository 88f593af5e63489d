"""Each kind of term through each call that takes it, at the usual size and at ten times that.

All the equations are variations on the logistic one. The larger job has ten times the span, the
samples and the doses. python -m benchmarks.features [WORD] runs the rows with that name.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import nddekit as nk

from .timing import duration, least, ratio, table

SPAN = 20
SAMPLES = 5  # in a unit of time
NOISE = 0.02
HISTORY = 0.5
BOUNDS = {"r": (0.2, 2), "tau": (0.3, 3)}
GRID = {"tau": np.linspace(0.5, 1.5, 20)}


@nk.equation
def plain(t, x, r=1.2, tau=1.1):
    return r * x(t) * (1 - x(t - tau))


@nk.equation(shapes={"x": 10})
def arrays(t, x, r=1.2, tau=1.1):
    return r * x(t) * (1 - x(t - tau)) + 0.1 * (np.roll(x(t), 1) - x(t))


@nk.equation(inputs=["dose"])
def doses(t, x, dose, r=1.2, tau=1.1):
    return r * x(t) * (1 - x(t - tau)) + 0.3 * dose(t)


@nk.equation
def events(t, x, r=1.2, tau=1.1):
    return r * x(t) * (1 - x(t - tau)) - 0.4 * nk.crossing(x(t) - 0.9)


@nk.equation
def gamma(t, x, r=1.2, tau=1.1):
    return r * x(t) * (1 - nk.average(lambda s: x(t - s), nk.Gamma(tau, 4.4)))


@nk.equation
def neutral(t, x, r=1.2, tau=1.1):
    return r * x(t) * (1 - x(t - tau) - 0.3 * x(t - tau).diff(t))


@nk.equation
def stiff(t, x, y, r=1.2, tau=1.1):
    return r * x(t) * (1 - y(t - tau)), 1e6 * (x(t) - y(t))


class Job:
    """An equation with noisy data from it, and the arguments that every call takes."""

    def __init__(self, equation: Any, span: int) -> None:
        self.equation = equation
        self.t = np.linspace(0, span, SAMPLES * span + 1)
        self.given: dict[str, Any] = {"history": HISTORY}
        if equation is doses:
            self.given["inputs"] = {"dose": nk.Impulses(np.arange(1, span, 2))}
        self.data = np.random.default_rng(0).normal(self.solve().detach(), NOISE)

    def solve(self) -> torch.Tensor:
        return nk.solve(self.equation(), t=self.t, **self.given).x

    def through(self, call: Callable[..., Any], *more: Any, **options: Any) -> Any:
        return call(self.equation(), self.t, self.data, *more, **self.given, **options)


CALLS: dict[str, Callable[[Job], Any]] = {
    "solve": Job.solve,
    "backward": lambda job: job.solve().square().sum().backward(),
    "train, 5 epochs": lambda job: job.through(nk.train, epochs=5, lr=0.01),
    "landscape, 20 points": lambda job: job.through(nk.landscape, GRID),
    "fit, with its report": lambda job: repr(job.through(nk.fit, bounds=BOUNDS)),
}


def rows(word: str) -> Iterator[list[str]]:
    equations = [plain, arrays, doses, events, gamma, neutral, stiff]
    for equation in (one for one in equations if word in one.name):
        jobs = Job(equation, SPAN), Job(equation, 10 * SPAN)
        cells = [equation.name]
        for call in CALLS.values():
            call(jobs[0])
            small, large = (least(functools.partial(call, job)) for job in jobs)
            cells.append(f"{duration(small)} ({ratio(large / small, 2)})")
        yield cells


if __name__ == "__main__":
    table(["term", *CALLS], rows("".join(sys.argv[1:])))
