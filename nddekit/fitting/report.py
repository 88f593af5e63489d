"""A result in words and as a table."""

import numpy as np

from .inference import Inference


def notes(fit: Inference) -> list[str]:
    """The doubts that the data leave, the gravest first."""
    problem, box, noise, said = fit.problem, fit.box, fit.noise, []
    delays = [fit.free[q] for q in box.delays]
    touched = box.touched(fit.best)
    for q, name in enumerate(fit.free):
        value, error, width = fit.best[q], fit.stderr[q], box.high[q] - box.low[q]
        if 4 * error > min(width, 4 * max(abs(value), box.typical[q])):
            fix = "hold it with `fixed`, or measure for longer or under other conditions"
            said.append(f"The data do not determine {name}: {fix}.")
        elif touched[:, q].any():
            side = "lower" if touched[0, q] else "upper"
            fix = "" if box.lag[q] and value < 1e-3 * width and box.low[q] == 0 else "; widen it"
            said.append(f"The estimate of {name} sits on its {side} bound, {value:.3g}{fix}.")
    for rival in map(fit.named, fit.rivals[:3]):
        where = ", ".join(f"{name} = {rival[name]:.3g}" for name in delays)
        rest = ", ".join(f"{n} = {rival[n]:.3g}" for n in fit.free if n not in delays)
        said.append(f"A rival delay fits about as well: {where}{rest and f' (with {rest})'}.")
    if _outpaces_samples(fit):
        said.append(
            "The fit swings between the samples, which are too far apart to confirm that. Check "
            "that the bounds and starting values are in the unit of t."
        )
    if better := fit.beats_no_delay():
        said.append("The delay fits clearly better than no delay at all.")
    elif better is not None:
        said.append("No delay at all fits about as well: these data are no evidence of one.")
    if problem.loss == "squares" and fit.least > 0.5 * len(noise.sd):
        said.append("The fit explains less than half of the data's variance. Look at its plot.")
    if noise.share and noise.sd.max() > 1e-5:
        said.append(
            f"The residuals are correlated over about {_digits(noise.memory, 2)} "
            f"{_unit(fit) or 'time units'}. The errors allow for that, but not for a wrong model."
        )
        opening = fit.view.gather(lambda s: s.record.t[s.row] < s.record.t0 + 2 * problem.pace)
        guessed = any(getattr(history, "guessed", False) for history in problem.histories)
        if guessed and fit.misfit[opening].var() > 3 * fit.misfit.var():
            said.append(
                'The start fits badly. If the system was already moving, try history="data".'
            )
    if problem.segment is not None:
        said.append(
            f"The record was fitted in {len(problem.stretches)} segments that restart from the "
            "data (multiple shooting). Predictions restart with them."
        )
    if box.ours.any():
        chosen = ", ".join(np.array(fit.free)[box.ours.any(axis=0)])
        said.append(f"Bounds were chosen from the data and the starting values for {chosen}.")
    return said


def _outpaces_samples(fit: Inference) -> bool:
    """Whether the fitted curve travels much further than a line through its sampled points."""
    shot = max(fit.view.shots, key=lambda shot: len(shot.times))
    times = shot.times[:200]
    fine = np.interp(np.arange(7 * len(times) - 6) / 7, np.arange(len(times)), times)
    x = shot.trace(fit.best, np.unique(fine), True)[0]
    whole, seen = (abs(np.diff(path, axis=0)).sum(axis=0) for path in (x, x[::7]))
    return bool(np.any(whole > 2.5 * seen + 1e-3 * abs(x).max()))


def _unit(fit: Inference) -> str | None:
    return fit.problem.records[0].clock.unit


def _digits(value: float, count: int) -> str:
    """So many significant digits, with no exponent where that is avoidable."""
    return f"{float(f'{value:.{count}g}'):.7g}"


def _rounded(value: float, error: float) -> str:
    """To the second digit of the error."""
    if not 0 < error < np.inf or not 0 < abs(value) < np.inf:
        return f"{value:.4g}"
    count = np.floor(np.log10(abs(value))) - np.floor(np.log10(error)) + 2
    return _digits(value, int(np.clip(count, 1, 7)))


def rows(fit: Inference) -> list[list[str]]:
    """The table of estimates."""
    table = [["parameter", "estimate", "std. error", "95% interval", "bounds"]]
    for name, value in fit.named(fit.best).items():
        label = f"{name} ({_unit(fit)})" if _unit(fit) and name in fit.problem.lag_names else name
        if name not in fit.free:
            table.append([label, _rounded(value, 0), "fixed", "", ""])
            continue
        q = fit.free.index(name)
        error = fit.stderr[q]
        interval = " to ".join(_rounded(end, error) for end in fit.interval(q, 0.95))
        bounds = " to ".join(_digits(end, 3) for end in fit.bounds[name])
        table.append([label, _rounded(value, error), _digits(error, 2), interval, bounds])
    return table


def heading(fit: Inference) -> str:
    """The line above the table."""
    scale = "" if fit.problem.scale == "linear" else f" on a {fit.problem.scale} scale"
    return (
        f"{fit.problem.equation.name} fitted to {len(fit.misfit)} measurements; "
        f"RMS residual {fit.rms:.4g}{scale}"
    )
