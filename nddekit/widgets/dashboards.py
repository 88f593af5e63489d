"""Training that can be watched and steered."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ipywidgets
import numpy as np
import torch
from matplotlib.artist import Artist
from numpy.typing import ArrayLike
from traitlets import Bunch

from nddekit import plots
from nddekit.training import parameters
from nddekit.training.descent import Training, TrainingRecord
from nddekit.training.objective import Loss, Objective
from nddekit.training.parameters import Model
from nddekit.training.rest import check_start, warn_of_motion, was_moving

from .examples import EXAMPLES, Example
from .explorer import reach
from .live import Change, Live
from .steering import SteeredRun

NOISE = {"none": 0.0, "5%": 0.05, "10%": 0.1, "25%": 0.25, "50%": 0.5}  # of the data's spread
ICONS = {"Start": "play", "Pause": "pause", "Step": "step-forward", "Reset": "undo"}
ENDINGS = {"threshold": "Converged", "diverged": "Diverged"}
OWN = "your model"
TICKS = 600  # of the delay's slider
EPOCHS = 1000  # an untouched run pauses after so many
SURVEY = 0.004  # the seconds of each frame that go to the landscape


class Dashboard(Live):
    """What `dashboard` returns. Each problem keeps its run while another is `shown`."""

    def __init__(self, examples: Mapping[str, Callable[[], Example]]) -> None:
        self.examples = examples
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
        system, noise, delay, rate = self.controls.values()
        delay.style.description_width = rate.style.description_width = "90px"
        delay.layout.width = "370px"
        rate.layout.width = "440px"
        self.readout = ipywidgets.HTML(layout={"width": "66px"})  # the delay, and not its tick
        sliders = ipywidgets.HBox([delay, self.readout]), rate
        super().__init__([system, noise, *self.buttons.values(), *sliders], "Training dashboard")
        self._runs: dict[str, SteeredRun] = {}
        self._held = False  # whether the delay's slider is the control that was touched last
        self._written: int | None = None  # the tick that is being written to it
        self._choose(system.value)
        self.shown.survey.work(0.1)
        self.frame()

    @property
    def record(self) -> TrainingRecord:
        """The path of your model, if you gave one, and otherwise of the problem that is shown."""
        return self._runs.get(OWN, self.shown).record

    @property
    def model(self) -> Model:
        """The model of `record`, as it stands."""
        return self.record.model

    @property
    def running(self) -> bool:
        """Whether it is training."""
        return self.shown.left > 0

    def run(self, epochs: int) -> "Dashboard":
        """Take up to so many steps of the problem that is shown, and draw where they end."""
        self.frame()
        self.shown.resume(epochs)
        try:
            while self.running:
                self.shown.step()
        finally:
            self.shown.left = 0
        self.shown.survey.work(0.5)
        self.frame()
        return self

    def close(self) -> None:
        self.shown.left = 0
        super().close()

    def _dragged(self, change: Bunch) -> None:
        if change.new != self._written:
            self._held = True
            self.post("delay", change.new)

    def _choose(self, name: str) -> None:
        if name not in self._runs:
            self._runs[name] = SteeredRun(
                self.examples[name](), NOISE[self.controls["noise"].value]
            )
        self.shown = self._runs[name]
        self.shown.left = 0
        self.controls["noise"].index = list(NOISE.values()).index(self.shown.noise)
        self.controls["delay"].description = plots.symbol(self.shown.delay)
        rate = self.controls["lr"]
        rate.min = min(-4, np.log10(self.shown.lr) - 2)
        rate.max = max(1, np.log10(self.shown.lr) + 1)
        rate.value = self.shown.lr

    def _apply(self, control: str, value: Any) -> None:
        run = self.shown
        match control:
            case "system":
                self._choose(value)
            case "noise" if NOISE[value] != run.noise:
                run.begin(NOISE[value])
            case "lr":
                run.lr = value
            case "delay":
                run.move(float(np.interp(value, [0, TICKS], run.ranges[run.delay])))
            case "Start":
                run.resume(EPOCHS)
            case "Step":
                run.resume(1)
                run.step()
            case "Pause":
                run.left = 0
            case "Reset":
                run.reset()

    def advance(self, changes: list[Change]) -> Iterable[Artist]:
        if changes:
            self._held = changes[-1][0] == "delay"
            if self.running:
                self.shown.left = EPOCHS
        for control, value in changes:
            self._apply(control, value)
        run = self.shown
        if self.running and all(control != "delay" for control, _ in changes):
            run.step()
        self.busy = run.survey.work(SURVEY) or self.running
        self.screen = run.panels.screen
        artists = run.show()
        self._move_slider()
        self._report()
        return artists

    def _move_slider(self) -> None:
        """Show the learned delay, but never under the user's hand.

        The kernel is not told when a drag begins or ends. So the slider stays put during training,
        and after a drag until another control is used.
        """
        run = self.shown
        delay = run.values()[run.delay]
        self.readout.value = f"{delay:.4g}"
        if not (self.running or self._held):
            self._written = round(np.interp(delay, run.ranges[run.delay], [0, TICKS]))
            self.controls["delay"].value = self._written
            self._written = None

    def _report(self) -> None:
        record = self.shown.record
        idle = "Paused" if record.epochs else "Ready"
        state = ENDINGS.get(record.reason, "Training" if self.running else idle)
        parts = [state, f"epoch {record.epochs}", f"loss {record.losses[-1]:.3g}"]
        parts += [f"{plots.symbol(k)} = {v:.4g}" for k, v in self.shown.values().items()][:7]
        diverged = record.reason == "diverged"
        if diverged:
            parts.append(
                f"Lower the learning rate and press Reset. The cause: {self.shown.failure}"
            )
        self.say(" · ".join(parts), alarm=diverged)


def dashboard(
    model: Model | None = None,
    t: ArrayLike | None = None,
    data: ArrayLike | None = None,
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
    if model is None and t is None and data is None:
        return Dashboard(EXAMPLES)
    if model is None or t is None or data is None:
        raise TypeError("give model, t and data together, or none of them for the ready-made ones")
    objective = Objective(model, t, data, history, loss, options)
    learned = Training(objective, optimizer, fixed).learned
    check_start(objective)
    if was_moving(objective):
        warn_of_motion()
    if ranges is None:
        ranges = _usual_ranges(objective, learned)
    if len(ranges) not in (1, 2) or not all(-np.inf < a < b < np.inf for a, b in ranges.values()):
        raise ValueError(f"ranges is {ranges}; give one or two names, each with (low, high)")
    own = Example(objective, dict(ranges), lr, threshold, {}, optimizer, fixed)
    return Dashboard({OWN: lambda: own} | EXAMPLES)


def _usual_ranges(
    objective: Objective, learned: dict[str, torch.Tensor]
) -> dict[str, tuple[float, float]]:
    """Ranges for the first delay, and for the first learned number that is not a delay."""
    places = parameters.entries(learned)
    delays = parameters.delays(objective.model)
    knobs = [
        name for name in parameters.knobs(objective.model, objective.history) if name in places
    ]
    names = knobs[:1] + [name for name in knobs[1:] if name not in delays][:1]
    ranges = {}
    for name in names or list(places)[:1]:
        tensor, index = places[name]
        ranges[name] = reach(learned[tensor][index].item(), name in delays)
    return ranges
