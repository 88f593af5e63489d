"""The checked options of a solve."""

import functools
import math
from typing import Any, NamedTuple

from nddekit.checks import require_known

from .tableaus import METHODS


class Settings(NamedTuple):
    """The method's name, then the fields of `Work` with the same names."""

    method: str
    dt: float
    rtol: float
    atol: float
    noise: float
    max_step: float
    max_steps: int
    tracking: int

    def apply(self, w: Any) -> None:
        """Write the settings into a `Work`."""
        _, w.dt, w.rtol, w.atol, w.noise, w.max_step, w.max_steps, w.tracking = self

    def watchful(self, span: tuple[float, float]) -> "Settings":
        """With steps too short to pass over a pulse in t, which error control would never see."""
        if self.dt or self.max_step < math.inf:
            return self
        return self._replace(max_step=(span[1] - span[0]) / min(100, self.max_steps / 2))


def _positive(name: str, value: float) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number, not {value}.")
    return float(value)


def default_rtol(eps: float) -> float:
    """The default tolerance for a dtype with the rounding unit eps."""
    return 1e-7 if eps < 1e-10 else 1e-5


@functools.lru_cache(maxsize=64)
def settings(
    eps: float,
    max_steps: int,
    method: str = "dopri5",
    dt: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_step: float | None = None,
    tracking: bool = True,
) -> Settings:
    """Check the options, and fill in the defaults for a dtype with the rounding unit eps."""
    require_known(method, METHODS, "method")
    rtol = default_rtol(eps) if rtol is None else _positive("rtol", rtol)
    if atol is not None and not 0 <= atol < math.inf:
        raise ValueError(f"atol must be a finite number, 0 or more, not {atol}.")
    longest = math.inf if max_step is None else _positive("max_step", max_step)
    max_steps = int(_positive("max_steps", max_steps))
    if not METHODS[method].adaptive:
        if dt is None:
            raise ValueError(f"method={method!r} takes fixed steps. Give their size, as in dt=0.1.")
        # The tolerance then serves only the iteration of a step that is longer than a delay.
        step = min(_positive("dt", dt), longest)
        return Settings(method, step, 100 * eps, 0.0, 10 * eps, longest, max_steps, tracking)
    if dt is not None:
        raise ValueError(
            f"dt={dt} needs a fixed-step method: 'euler', 'heun' or 'rk4'. "
            "To bound the adaptive method's steps, use max_step."
        )
    if not tracking:
        raise ValueError("breakpoints=False needs a fixed-step method: 'euler', 'heun' or 'rk4'.")
    rtol = max(rtol, 4 * eps)
    noise = max(1e-6 * rtol, 10 * eps) if atol is None else 0.0
    return Settings(method, 0.0, rtol, atol or 0.0, noise, longest, max_steps, True)
