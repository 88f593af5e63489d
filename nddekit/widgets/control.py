"""Training that can be watched and steered."""

import inspect
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ipywidgets
import numpy as np
import torch
from matplotlib.artist import Artist

from nddekit import plots
from nddekit.errors import SolveError
from nddekit.models.equation import EquationModel
from nddekit.training import parameters
from nddekit.training.descent import Training, TrainingRecord
from nddekit.training.objective import Loss, Objective

from .examples import EXAMPLES, Example
from .explorer import reach
from .live import Live
from .panels import Panels
from .survey import Survey

NOISE = {"none": 0.0, "5%": 0.05, "10%": 0.1, "25%": 0.25, "50%": 0.5}  # of the data's spread
ICONS = {"Start": "play", "Pause": "pause", "Step": "step-forward", "Reset": "undo"}
ENDINGS = {"threshold": "Converged", "diverged": "Diverged"}
TICKS = 600  # of the delay's slider
EPOCHS = 1000  # an untouched run pauses after so many


class Dashboard(Live):
    """What `dashboard` returns. `model` is the model being trained, and `record` its path."""

    def __init__(self, examples: Mapping[str, Callable[[], Example]]) -> None:
        self.examples, self.running, self.noise = examples, False, 0.0
        self.controls = {
            "system": ipywidgets.Dropdown(options=list(examples), description="system"),
            "noise": ipywidgets.Dropdown(options=list(NOISE), description="noise"),
            # In whole ticks: the browser rounds any other value and sends it back like a drag.
            "delay": ipywidgets.IntSlider(max=TICKS, readout=False),
            "lr": ipywidgets.FloatLogSlider(
                0.1, min=-4, max=1, step=0.001, description="learning rate", readout_format=".2g"
            ),
        }
        self.controls["noise"].layout.width = "190px"
        for name in ("system", "noise", "lr"):
            self.watch(name, self.controls[name])
        self.controls["delay"].observe(self._dragged, "value")
        self.buttons = {}
        for name, icon in ICONS.items():
            button = ipywidgets.Button(description=name, icon=icon, layout={"width": "90px"})
            button.on_click(lambda button: self.post(button.description))
            self.buttons[name] = button
        system, noise, *sliders = self.controls.values()
        for control in sliders:
            control.layout.width, control.style.description_width = "440px", "90px"
        super().__init__([system, noise, *self.buttons.values(), *sliders], "Training dashboard")
        self._moving_slider, self._last_drag = 0, -np.inf  # a thread, and a time
        self._starts: dict[str, dict] = {}
        self._choose(system.value)
        self.survey.work(0.1)
        self.frame()

    @property
    def model(self) -> Any:
        return self.record.model

    @property
    def record(self) -> TrainingRecord:
        return self.training.record

    def run(self, epochs: int) -> "Dashboard":
        """Take up to so many steps at once, and show where they end."""
        self.frame()
        self._resume(epochs)
        while self.running:
            self._step()
        self.survey.work(0.5)
        self.frame()
        return self

    def _dragged(self, change: Any) -> None:
        if self._moving_slider != threading.get_ident():
            self._last_drag = time.monotonic()
            self.post("delay", np.interp(change.new, [0, TICKS], next(iter(self.ranges.values()))))

    def _choose(self, name: str) -> None:
        self.example, self.running = self.examples[name](), False
        self.lr, rate = self.example.lr, self.controls["lr"]
        rate.min, rate.max = min(-4, np.log10(self.lr) - 2), max(1, np.log10(self.lr) + 1)
        rate.value = self.lr
        self._prepare()
        self._start = self._starts.setdefault(name, parameters.snapshot(self.training.learned))

    def _prepare(self) -> None:
        """Begin a new record at the model's present values."""
        example, clean = self.example, self.example.objective
        spread = (clean.data - clean.data.nanmean(0)).square().nanmean(0).sqrt()
        jitter = np.random.default_rng(0).standard_normal(clean.data.shape)
        data = plots.array(clean.data) + self.noise * plots.array(spread) * jitter
        options = dict(clean.options)
        if isinstance(clean.model, EquationModel) and "dt" not in options:
            options.setdefault("max_step", np.ptp(clean.t.numpy()) / 150)  # λ is known step by step
        objective = Objective(clean.model, clean.t, data, clean.history, clean.loss, options)
        self.training = Training(objective, example.optimizer, example.fixed)
        self.places = parameters.locate(self.training.learned, example.ranges)
        self.ranges = dict(example.ranges)
        self.controls["delay"].description = plots.symbol(next(iter(self.ranges)))
        self.panels = Panels(self.training, self.ranges, example.truth)
        self.screen = self.panels.screen
        self.survey = Survey(self.training, self.ranges, clean.options, self.panels.show_landscape)
        self._restart()

    def _restart(self) -> None:
        """Take up the model's present values, in place of the last row. Momentum is dropped."""
        self.record.reason, self.note = "running", ""
        self._steps = self.training.steps(self.lr)
        if self._pull() and self.record.epochs:
            del self.record.rows[-2], self.record.losses[-2]

    def _pull(self) -> bool:
        try:
            next(self._steps)
        except (SolveError, FloatingPointError) as error:
            if not self.record.losses:
                raise
            self.record.reason, self.running, self.note = "diverged", False, str(error)
        return self.record.reason != "diverged"

    def _resume(self, epochs: int) -> None:
        if inspect.getgeneratorstate(self._steps) == "GEN_CLOSED":
            self._restart()
        self.record.reason, self.running, self._left = "running", epochs > 0, epochs

    def _step(self) -> None:
        for group in self.training.optimizer.param_groups:
            group["lr"] = self.lr
        self._left -= 1
        if self._pull() and self.record.losses[-1] < self.example.threshold:
            self.record.reason = "threshold"
        self.running = self._left > 0 and self.record.reason == "running"

    def advance(self, changes: dict[str, Any]) -> Iterable[Artist]:
        if changes:
            self._left = EPOCHS
        for control, value in changes.items():
            match control:
                case "system":
                    self._choose(value)
                case "noise":
                    self.noise = NOISE[value]
                    self._prepare()
                case "lr":
                    self.lr = value
                case "delay":
                    name, index = next(iter(self.places.values()))
                    self.training.learned[name].data[index] = value
                    self._restart()
                case "Start" | "Step":
                    self._resume(EPOCHS if control == "Start" else 1)
                case "Pause":
                    self.running = False
                case "Reset":
                    parameters.restore(self.training.learned, self._start)
                    self.running = False
                    self._prepare()
        if self.running and "delay" not in changes:
            self._step()
        track = np.array([[row[k][i] for k, i in self.places.values()] for row in self.record.rows])
        self._keep_in_view(track[-1])
        self.busy = self.survey.work(0.004) or self.running
        self.panels.show(track)
        self._report(next(iter(self.places)), track[-1, 0])
        return self.panels.artists()

    def _keep_in_view(self, point: np.ndarray) -> None:
        for (name, (low, high)), value in zip(self.ranges.items(), point, strict=True):
            if not low <= value <= high:
                edge = value + np.sign(value - low) * (high - low) / 4
                edge = max(edge, 0) if value >= 0 else edge
                self.ranges[name] = min(low, edge), max(high, edge)
                self.panels.set_ranges(self.ranges)

    def _report(self, delay: str, value: float) -> None:
        """Move the slider to the learned delay, unless it is in use, and write the numbers."""
        if time.monotonic() - self._last_drag > 0.5 or not self.running:
            self._moving_slider = threading.get_ident()
            self.controls["delay"].value = round(np.interp(value, self.ranges[delay], [0, TICKS]))
            self._moving_slider = 0
        record, reason = self.record, self.record.reason
        values = {delay: value} | {k: v for k, v in record.final.items() if isinstance(v, float)}
        idle = "Paused" if record.epochs else "Ready"
        state = ENDINGS.get(reason, "Training" if self.running else idle)
        parts = [state, f"epoch {record.epochs}", f"loss {record.losses[-1]:.3g}"]
        parts += [f"{plots.symbol(name)} = {v:.4g}" for name, v in values.items()][:7]
        if reason == "diverged":
            parts.append(f"Lower the learning rate and press Reset. The cause: {self.note}")
        self.say(" · ".join(parts), alarm=reason == "diverged")


def dashboard(
    model: Any = None,
    t: Any = None,
    data: Any = None,
    *,
    history: Any = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    lr: float = 0.05,
    threshold: float = 0.0,
    loss: Loss = "integral",
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
    fixed: Iterable[str] = (),
    **options: Any,
) -> Dashboard:
    """Watch `nk.train` at work, one epoch a frame, and steer it.

    With no arguments it offers ready-made problems. Given a model and data, it puts them first in
    that list, and trains the model in place; Reset puts the starting values back.

    Parameters
    ----------
    model, t, data, history, lr, threshold, loss, optimizer, fixed, **options
        As for `nk.train`.
    ranges
        One or two names, each with (low, high): the axes of the landscape. The first gets the
        slider. By default they are the first delay and the first other single number.

    Examples
    --------
    >>> lab = dashboard().run(epochs=3)
    >>> lab.record.epochs, lab.model.equation.name
    (3, 'logistic')
    """
    given = [item is not None for item in (model, t, data)]
    if not any(given):
        return Dashboard(EXAMPLES)
    if not all(given):
        raise TypeError("give model, t and data together, or none of them for the ready-made ones")
    objective = Objective(model, t, data, history, loss, options)
    learned = Training(objective, optimizer, fixed).learned
    if ranges is None:
        places, delays = parameters.entries(learned), parameters.delays(model)
        names = [name for name in parameters.knobs(model, objective.history) if name in places]
        names = names[:1] + [name for name in names[1:] if name not in delays][:1]
        names = names or list(places)[:1]
        ranges = {k: reach(learned[places[k][0]][places[k][1]].item(), k in delays) for k in names}
    if len(ranges) not in (1, 2) or not all(-np.inf < a < b < np.inf for a, b in ranges.values()):
        raise ValueError(f"ranges is {ranges}; give one or two names, each with (low, high)")
    own = Example(objective, dict(ranges), lr, threshold, {}, optimizer, fixed)
    return Dashboard({"your model": lambda: own} | EXAMPLES)
