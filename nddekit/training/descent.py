"""Algorithm 1 of Stephany et al.: solve, compare, run the adjoint, take a step."""

import itertools
import sys
import warnings
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nddekit.backends.tensor.capture import leaf_nodes
from nddekit.checks import held
from nddekit.errors import SolveError
from nddekit.models.equation import EquationModel
from nddekit.progress import progress

from . import parameters
from .objective import Loss, Objective
from .parameters import Model
from .rest import check_start, doubts, warn_of_motion, was_moving

RECORDED = 1024  # the path of a larger tensor is not kept
LEAST_SHAPE = 1e-3  # a gamma kernel with less has nearly all its lags at 0
SMALL_DATA = 0.1
RETREATS = 60  # halvings of a step that made a delay negative, after which nothing is left of it


@dataclass(repr=False)
class TrainingRecord:
    """The path of a run. Row k holds the values after k steps, and the loss at those values."""

    model: Model
    reason: str = "running"  # then "threshold", "epochs", "interrupted" or "diverged"
    losses: list[float] = field(default_factory=list)
    rows: list[dict[str, np.ndarray]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # reasons to doubt the result

    @property
    def epochs(self) -> int:
        """The number of steps taken."""
        return len(self.losses) - 1

    @property
    def converged(self) -> bool:
        """Whether the loss fell below the threshold."""
        return self.reason == "threshold"

    @property
    def loss(self) -> np.ndarray:
        """Shape (epochs + 1,)."""
        return np.array(self.losses)

    @property
    def params(self) -> dict[str, np.ndarray]:
        """Name to values, of shape (epochs + 1, ...)."""
        return {name: np.array([row[name] for row in self.rows]) for name in self.rows[0]}

    @property
    def final(self) -> dict[str, Any]:
        """Name to last value: a float, or an array where there are several."""
        return {name: v.item() if v.size == 1 else v for name, v in self.rows[-1].items()}

    def __repr__(self) -> str:
        values = [f"{k} = {v:.4g}" for k, v in self.final.items() if isinstance(v, float)]
        summary = ", ".join([f"loss {self.losses[-1]:.2g}", *values[:8]])
        line = f"TrainingRecord({self.epochs} epochs, {self.reason}: {summary})"
        return "\n".join([line, *self.notes])


def _floors(model: Model) -> list[tuple[Tensor, float]]:
    """The tensors that are delays outright, which stop at zero, and the shapes of gamma kernels."""
    named = parameters.tensors(model)
    if not isinstance(model, EquationModel):
        return [(tensor, 0.0) for name, tensor in named.items() if name.startswith("delays")]
    equation = model.equation
    floors = dict.fromkeys(equation.durations, 0.0)
    floors |= dict.fromkeys(equation.kernel_shapes, LEAST_SHAPE)
    places = ((*equation.entries[name], floor) for name, floor in floors.items())
    return [(named[name][(..., *index)], floor) for name, index, floor in places]  # type: ignore[index]


def _scale_epsilon(optimizer: torch.optim.Optimizer, data: Tensor) -> None:
    """Adam ignores gradients below its `eps`, and data in small units give only such gradients."""
    square = float(data.nan_to_num().abs().max()) ** 2
    for group in optimizer.param_groups:
        if isinstance(group.get("eps"), float) and 0 < square < SMALL_DATA**2:
            least = max(torch.finfo(tensor.dtype).tiny for tensor in group["params"]) ** 0.5
            group["eps"] = max(group["eps"] * square, least)


class Training:
    """Algorithm 1 as a generator, for `train` and the dashboard. `train` describes the arguments.

    While `steps` is suspended, `solution` and the tensors' gradients belong to the last row of
    `record`, and the learning rate in `optimizer` may be changed.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
        fixed: Iterable[str] = (),
    ) -> None:
        if not callable(optimizer):
            raise TypeError(
                f"optimizer is a {type(optimizer).__name__}; give the class, as in "
                "optimizer=torch.optim.SGD, and the learning rate as lr="
            )
        self.objective = objective
        self.make_optimizer = optimizer
        self.record = TrainingRecord(objective.model)
        self.tensors = dict(objective.tensors)
        for name, tensor in self.tensors.items():
            if not tensor.is_leaf:
                raise ValueError(
                    f"{name} was computed from another tensor, so a step would not change it; "
                    "pass a number or a leaf tensor, and compute inside the model"
                )
        captured = leaf_nodes(objective(objective.solve().x), list(self.tensors.values()))
        self.tensors |= {f"captured{k}": node.variable for k, node in enumerate(captured, 1)}
        fixed = held(fixed, self.tensors)
        self.learned = {k: v for k, v in self.tensors.items() if v.requires_grad and k not in fixed}
        if not self.learned:
            raise ValueError("nothing is left to learn: every parameter is fixed or frozen")
        floors = _floors(objective.model)
        self._floors = [(x, least) for x, least in floors if x.requires_grad]
        self._good = parameters.snapshot(self.learned)

    def _evaluate(self) -> float:
        """Solve, and fill in the gradients. A step that made a delay negative is cut short."""
        for tensor, least in self._floors:
            tensor.data.clamp_(min=least)
        for retreats_left in reversed(range(RETREATS)):
            try:
                solution = self.objective.solve()
                break
            except ValueError:  # a delay such as a - b, which has no floor of its own
                if not retreats_left:
                    raise
                for name, tensor in self.learned.items():
                    tensor.data.lerp_(self._good[name], 0.5)
        loss = self.objective(solution.x)
        self.optimizer.zero_grad()
        loss.backward(inputs=list(self.learned.values()))
        gradients = [v.grad.sum().item() for v in self.learned.values() if v.grad is not None]
        if not np.isfinite(loss.item() + sum(gradients)):
            raise FloatingPointError(f"the loss ({loss.item():.3g}) or its gradient is not finite")
        self.solution = solution
        return loss.item()

    def steps(self, lr: float) -> Generator[float, None, None]:
        """Yield the loss at the present values, then after each step of a fresh optimiser.

        However it ends, the model is left at the last values that were recorded.
        """
        self.optimizer = self.make_optimizer(list(dict.fromkeys(self.learned.values())), lr=lr)
        if isinstance(self.make_optimizer, type):
            _scale_epsilon(self.optimizer, self.objective.data)
        try:
            while True:
                loss = self._evaluate()
                good = parameters.snapshot(self.learned)
                row = {k: v.cpu().numpy() for k, v in good.items() if v.numel() <= RECORDED}
                self._good = good
                self.record.rows.append(row)
                self.record.losses.append(loss)
                yield loss
                # The optimiser's first call gets the loss in hand. L-BFGS goes on to ask for more.
                losses = itertools.chain([loss], iter(self._evaluate, None))
                self.optimizer.step(losses.__next__)
        except (Exception, KeyboardInterrupt):
            parameters.restore(self.learned, self._good)
            raise


def train(
    model: Model,
    t: ArrayLike,
    data: ArrayLike,
    *,
    history: Any = None,
    epochs: int = 1000,
    lr: float = 0.1,
    threshold: float = 0.0,
    loss: Loss = "integral",
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
    fixed: Iterable[str] = (),
    **options: Any,
) -> TrainingRecord:
    """Learn the delays and parameters by gradient descent, changing `model` in place.

    This is a local search, made to be watched. For an answer with error bars, use `nk.fit`.

    Parameters
    ----------
    model
        An equation at its starting values, or an `nk.DDE`. Every tensor that the loss depends on
        and that requires a gradient is learned. Delays never go below zero.
    t, data
        Times (n,) and measurements (n,) or (n, ...), shaped like the solution. NaN is a gap.
    history
        As for `nk.solve`. By default the system rests at the first row of data until then, and a
        record that contradicts this gets a warning. A tensor that requires a gradient is learned,
        and recorded as "x0".
    epochs, lr, threshold
        Stop after so many steps at this learning rate, or once the loss is below the threshold.
    loss
        "integral" is the paper's equation 2: the squared error integrated by the trapezoidal
        rule, plus the squared error at the end. "squares" is its plain sum. Or a function(x, data).
    optimizer
        A class from `torch.optim`, or anything else that takes ``(tensors, lr=lr)``.
    fixed
        Names that keep their values.
    **options
        Passed to `nk.solve`.

    Returns
    -------
    TrainingRecord
        Also after an interrupt, and, with a warning, after a run that diverged.

    Examples
    --------
    >>> import nddekit as nk
    >>> t = torch.linspace(0, 10, 101, dtype=torch.float64)
    >>> data = nk.solve(nk.systems.logistic(r=1.0, a=1.0, tau=1.0), 2.0, t).x
    >>> record = train(nk.systems.logistic(r=1.75, a=1.75, tau=1.75), t, data, threshold=1e-5)
    >>> record.converged, round(record.final["tau"], 2)
    (True, 1.0)
    """
    if not (epochs >= 0 and 0 < lr < np.inf):
        raise ValueError(f"epochs is {epochs} and lr is {lr}; give epochs >= 0 and a positive lr")
    training = Training(Objective(model, t, data, history, loss, options), optimizer, fixed)
    record = training.record
    check_start(training.objective)
    moving = was_moving(training.objective)
    try:
        with progress(label="training", total=epochs) as bar:
            for value in training.steps(lr):
                if value < threshold or record.epochs >= epochs:
                    record.reason = "threshold" if value < threshold else "epochs"
                    break
                bar.set_postfix_str(f"loss {value:.3g}", refresh=False)
                bar.update()
    except (KeyboardInterrupt, SolveError, FloatingPointError) as error:
        if not record.losses:
            raise
        del record.rows[len(record.losses) :]
        record.reason = "interrupted" if isinstance(error, KeyboardInterrupt) else "diverged"
        if record.reason == "diverged":
            advice = "The model keeps its last good values; try a smaller lr."
            message = f"training diverged after {record.epochs} epochs: {error}\n{advice}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        else:
            done = f"{record.epochs} of {epochs} epochs"
            print(f"Training was interrupted after {done}, and is unfinished.", file=sys.stderr)
    if moving or (record.reason != "interrupted" and was_moving(training.objective)):
        warn_of_motion()
    record.notes = doubts(training.objective, training.solution.x, record.losses)
    return record
