"""The calls that users make."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import pandas as pd

from nddekit.arrays import as_array
from nddekit.checks import require_known
from nddekit.models.equation import EquationModel

from .box import Box
from .data import Clock, record
from .inference import Inference
from .parallel import processes, spread
from .pose import labels, pose
from .result import Result
from .strategy import estimate


def fit(
    model: Any,
    t: Any,
    data: Any,
    *,
    history: Any = None,
    bounds: Mapping[str, Any] | None = None,
    fixed: Iterable[str] = (),
    inputs: Any = None,
    seed: int = 0,
    observe: Any = None,
    weights: Any = None,
    scale: str = "linear",
    loss: str = "squares",
    t0: Any = None,
    unit: str | None = None,
    segment: float | None = None,
    search: str = "global",
) -> Result:
    """Fit an equation's parameters and delays to measurements, with no need of a good guess.

    Parameters
    ----------
    model
        Made by an `nk.equation`. Its values are one start among many, and it is left unchanged.
    t : (n,)
        Numbers, dates or time spans, in any order. For several experiments that share parameters,
        `t` and `data` are lists; so may be `history`, `inputs`, `weights` and `t0`.
    data : (n,) or (n, k)
        One column for each state, or for each item of `observe`. NaN is missing.
    history
        For each state a number, a parameter's name, or None to fit a constant named "x0" for the
        state x. Or any history that `nk.solve` takes; a function's keyword defaults are fitted,
        as in ``lambda s, a=1.0, b=0.0: a + b * s``. Or "data", for the opening of the record.
    bounds
        Name to (low, high). What is left out, or None, is chosen from the data and the model.
    fixed
        Names of the parameters that keep the model's values.
    inputs
        Name to an `nk.Series`, or to a column beside `t` whose values hold until the next.
    seed
        The same seed gives the same result.
    observe
        The measured states' names, or a SymPy function of states and parameters by name, whose
        keyword defaults are fitted too: ``lambda I, share=0.5: share * I``.
    weights : (n,) or (n, k)
        Proportional to 1 / variance. Without them, each column's noise level is estimated.
    scale : "linear", "log" or "log1p"
        On which the model is compared with the data.
    loss : "squares", "huber" or "cauchy"
        The last two resist outliers.
    t0
        The initial time, if it is not the earliest of `t`.
    unit
        Of time. Dates become "seconds", "minutes", "hours", "days", "weeks" or "years".
    segment
        Restart from the data after this long. Chaotic records get this by themselves.
    search : "global" or "local"
        The second only goes downhill from the model's values.

    Examples
    --------
    >>> import nddekit as nk
    >>> t = np.linspace(0, 10, 101)
    >>> x = nk.solve(nk.systems.logistic(tau=1.4), 2.0, t).x.detach().numpy()
    >>> data = x + np.random.default_rng(0).normal(0, 0.02, x.shape)
    >>> result = fit(nk.systems.logistic(), t, data, history=2.0)
    >>> round(result.params["tau"], 1)
    1.4
    """
    if not isinstance(model, EquationModel):
        raise TypeError(
            f"fit needs a model made with @nk.equation, such as nk.systems.logistic(), but got "
            f"{type(model).__name__}. Call an equation to make a model. To learn an nk.DDE or a "
            "network by gradient descent, use nk.train or nk.layers"
        )
    require_known(search, ["global", "local"], "search")
    several = isinstance(t, list | tuple) and len(t) > 0 and np.ndim(t[0]) > 0
    ts = list(t) if several else [t]

    def each(name: str, value: Any) -> list:
        if not (several and isinstance(value, list)):
            return [value] * len(ts)
        if len(value) != len(ts):
            raise ValueError(f"{name} lists {len(value)} experiments, but t lists {len(ts)}")
        return value

    states = len(model.equation.states)
    if (
        several
        and isinstance(history, list)
        and len(history) == states > 1
        and np.isscalar(history[0])
    ):
        raise ValueError(
            f"history is {history}, but here a list has one entry for each experiment; give one "
            "history for all as a tuple, or a list of tuples"
        )
    datas = each("data", list(data)) if several else [data]
    clocks = [Clock.of(times, unit or Clock.of(ts[0], None).unit) for times in ts]
    columns = ts, datas, each("weights", weights), each("inputs", inputs), each("t0", t0), clocks
    records = [record(*arguments) for arguments in zip(*columns, strict=True)]
    choices = observe, fixed, scale, loss, weights is not None, segment
    problem = pose(model, records, labels(datas[0]), each("history", history), *choices)
    for name in bounds or {}:
        require_known(name, problem.names, "parameter to bound")
    box, rng = Box(problem, bounds or {}), np.random.default_rng(seed)
    problem, pool = estimate(problem, box, rng, local=search == "local")
    return Result(Inference(problem, box, pool, seed))


def study(
    model: Any, t: Any, datasets: Sequence, *, executor: Executor | None = None, **options: Any
) -> pd.DataFrame:
    """Fit each of many data sets, as in a simulation study, on every core or on `executor`.

    `options` go to `fit`, and the seed of each fit is the number of its data set. Returns the rows
    of every `Result.to_frame`, indexed by (parameter, run).
    """
    options = {"model": model, "t": t, **options}
    jobs = [(run, as_array(data, "data"), options) for run, data in enumerate(datasets)]
    frames = spread(_run, jobs, executor or processes(), "fitting")
    table = pd.concat(frames, keys=range(len(frames)), names=["run"]).swaplevel()
    return table.sort_index()


def _run(run: int, data: np.ndarray, options: dict[str, Any]) -> pd.DataFrame:
    return fit(data=data, **{"seed": run, **options}).to_frame()
