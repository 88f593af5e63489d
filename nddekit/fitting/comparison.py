"""Which of several models do the data prefer?"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nddekit.reports import as_html, as_text

from .result import Result

# Differences of AIC, by Burnham and Anderson's rule of thumb: below the first there is little to
# choose between two models, and above the second the worse has essentially no support.
SLIGHT, DECISIVE = 2, 10
CORRELATED = 1.5  # errors whose variance correlation has raised this much also weaken a comparison


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `nk.compare` found.

    Attributes
    ----------
    table : DataFrame
        A row for each model, the best first: the number of estimated values, the log-likelihood,
        the AIC, its excess over the best, and Akaike's weight.
    verdict : str
    best : Result
    """

    table: pd.DataFrame
    verdict: str
    best: Result

    def _rows(self) -> list[list[str]]:
        rows = [["model", "parameters", "log-likelihood", "AIC", "ΔAIC", "weight"]]
        for name, count, *criteria, weight in self.table.itertuples():
            rows.append([name, str(count), *(f"{x:.1f}" for x in criteria), f"{weight:.2f}"])
        return rows

    def __repr__(self) -> str:
        return f"{as_text(self._rows())}\n{self.verdict}"

    def _repr_html_(self) -> str:
        return as_html(self._rows(), self.verdict)


def compare(*results: Result, **named: Result) -> Comparison:
    """Rank fits of the same data by Akaike's information criterion, and give a verdict in words.

    A fit is named after its equation, or by its keyword. Fits of different data, or on different
    scales, are refused: their likelihoods measure different things.

    Examples
    --------
    >>> import nddekit as nk
    >>> t = np.linspace(0, 10, 101)
    >>> x = nk.solve(nk.systems.logistic(), 2.0, t).x.detach().numpy()
    >>> data = np.random.default_rng(0).normal(x, 0.02)
    >>> delayed = nk.fit(nk.systems.logistic(), t, data)
    >>> instant = nk.fit(nk.systems.logistic(tau=0.0), t, data, fixed=["tau"])
    >>> compare(delayed=delayed, instant=instant).best is delayed
    True
    """
    fits = _by_name(results, named)
    first, *others = fits
    for other in others:
        _require_comparable(fits[first], fits[other], f"{first} and {other}")
    table = pd.DataFrame(
        [(fit.estimated, fit.log_likelihood, fit.aic) for fit in fits.values()],
        pd.Index(fits, name="model"),
        ["parameters", "log_likelihood", "aic"],
    ).sort_values("aic", kind="stable")
    table["delta_aic"] = table["aic"] - table["aic"].iloc[0]
    support = np.exp(-table["delta_aic"] / 2)
    table["weight"] = support / support.sum()
    best = fits[table.index[0]]
    return Comparison(table, _verdict(table, _inflation(best)), best)


def _by_name(results: tuple[Result, ...], named: dict[str, Result]) -> dict[str, Result]:
    for result in (*results, *named.values()):
        if not isinstance(result, Result):
            raise TypeError(f"compare takes results of nk.fit, but got {type(result).__name__}")
    if len(results) + len(named) < 2:
        raise ValueError("compare needs two or more results, as in nk.compare(result, other)")
    names = [result.inference.setup.equation.name for result in results]
    taken = [*names, *named]
    labels = [f"{n} ({i + 1})" if taken.count(n) > 1 else n for i, n in enumerate(names)]
    return dict(zip(labels, results, strict=True)) | named


def _require_comparable(one: Result, other: Result, names: str) -> None:
    measures = [result.inference.likelihood.measure for result in (one, other)]
    if measures[0] != measures[1]:
        raise ValueError(
            f"{names} cannot be compared: one is a likelihood of {measures[0]}, and the other of "
            f"{measures[1]}. Fit both on the same scale, and both or neither as counts"
        )
    ours, theirs = _measurements(one), _measurements(other)
    if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-12, atol=0):
        raise ValueError(
            f"{names} cannot be compared: they were fitted to different data ({len(ours)} and "
            f"{len(theirs)} measurements). Fit both to the same measurements"
        )


def _measurements(result: Result) -> np.ndarray:
    """The values that a fit accounts for, in an order that no layout of the data changes."""
    fit = result.inference
    residuals = fit.likelihood.residuals(fit.best)
    used = [record.y[~np.isnan(r)] for record, r in zip(fit.setup.records, residuals, strict=True)]
    return np.sort(np.concatenate(used))


def _inflation(result: Result) -> float:
    """By how much correlated noise has raised the variance of a typical estimate, if at all."""
    fit = result.inference
    if fit.errors.variance == np.inf:
        return 1.0
    inflation = float(np.median(fit.errors.rise[fit.shown]) / fit.errors.variance)
    return inflation if inflation > CORRELATED else 1.0


def _verdict(table: pd.DataFrame, inflation: float) -> str:
    """The best against its closest rival. Correlated measurements count as fewer."""
    criterion = 2 * table["parameters"] - 2 * table["log_likelihood"] / inflation
    best = table.index[0]
    rival = criterion.iloc[1:].idxmin()
    lead = criterion[rival] - criterion[best]
    difference = f"ΔAIC = {table['delta_aic'][rival]:.1f}"
    if inflation > 1:
        difference += f", or {lead:.1f} allowing for the correlation of the residuals"
    if lead > DECISIVE:
        return f"The data clearly prefer {best} to {rival} ({difference})."
    if lead > SLIGHT:
        return f"The data prefer {best}, but do not rule out {rival} ({difference})."
    counts = table["parameters"][[best, rival]]
    simpler = f" {counts.idxmin()} is the simpler." if counts.nunique() > 1 else ""
    return f"The data cannot tell {best} from {rival} ({difference}).{simpler}"
