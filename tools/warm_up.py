"""Compile what the lessons use, so that none of them shows a notice: python -m tools.warm_up"""

import nddekit as nk
from nddekit.models.equation import Equation


def averaging(kernel: nk.Uniform | nk.Gamma) -> Equation:
    """An equation with this kernel."""
    return nk.equation(lambda t, x: -nk.average(lambda s: x(t - s), kernel))


def warm_up() -> None:
    """Use each part that is compiled by itself: solver, sampler, integrals and filter."""
    nk.solve(nk.systems.logistic(), 2.0, [0, 1])
    nk.solve(nk.systems.logistic(), lambda s: 2 + s, [0, 1])
    for kernel in (nk.Uniform(0, 1), nk.Gamma(1, 2)):
        nk.solve(averaging(kernel)(), 1.0, [0, 1])
    nk.fit(nk.systems.decay(), range(6), [9, 5, 4, 1, 2, 0], history=9, process_noise=True)


if __name__ == "__main__":
    warm_up()
