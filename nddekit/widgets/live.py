"""Controls above a picture, kept up to date by a task in the notebook's kernel."""

import asyncio
import base64
import html
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NoReturn

import ipywidgets
from IPython import get_ipython
from IPython.core.interactiveshell import ExecutionResult
from IPython.display import HTML, display
from matplotlib.artist import Artist

from nddekit.style import COLOURS

from .receipts import Receipts
from .screen import Screen, as_jpeg, as_png

FRAME = 1 / 30  # seconds
BREATH = 0.004  # the least pause between frames, in which the kernel reads its messages
Change = tuple[str, Any]  # a control's name, and its new value or None for a click

# JupyterLab saves a reference to a widget, which is dead when the notebook is reopened. So a still
# picture goes above each widget, and these rules show whichever of the two is of use.
_STILL_OR_LIVE = """<style>
.jp-OutputArea-child:has(.nddekit-still):has(+ * .nddekit-live) { display: none }
.jp-OutputArea-child:has(.nddekit-still) + :not(:has(.nddekit-live)) { display: none }
</style>"""


class Live:
    """Controls above a picture. Subclasses provide `screen` and `advance`.

    Callbacks, which may run on another thread, only `post` changes. The task alone calls
    `advance`, so nothing else touches a model or the figure.
    """

    screen: Screen
    # For each widget whose task runs: the cells that show it, and the run of each that did so.
    _running: ClassVar[dict["Live", dict[str | None, object]]] = {}

    def __init__(self, controls: Sequence[ipywidgets.Widget], title: str) -> None:
        self.title = title
        self.busy = False  # whether `advance` has work of its own
        self.error: BaseException | None = None
        self.image = ipywidgets.Image(format="jpeg", layout={"max_width": "100%"})
        self.status = ipywidgets.HTML()
        bar = ipywidgets.HBox(controls, layout={"flex_flow": "row wrap", "max_width": "960px"})
        self.widget = ipywidgets.VBox([bar, self.status, ipywidgets.Box([self.image])])
        self.widget.add_class("nddekit-live")
        self.task: asyncio.Task[None] | None = None
        self.receipts = Receipts(self._wake)
        self._changes: deque[Change] = deque()
        self._woken = asyncio.Event()

    def advance(self, changes: list[Change]) -> Iterable[Artist]:
        """Apply the changes in order, do one frame's work, and return the moving artists."""
        raise NotImplementedError

    def post(self, name: str, value: object = None) -> None:
        """Hand a control's new value, or a click, to the next frame."""
        self._changes.append((name, value))
        self._wake()

    def watch(self, name: str, control: ipywidgets.Widget) -> None:
        """Post every new value of `control` under `name`."""
        control.observe(lambda change: self.post(name, change.new), "value")

    def say(self, words: str, alarm: bool = False) -> None:
        """Put plain text in the status line."""
        style = f"color: {COLOURS['warning']}" if alarm else "font-variant-numeric: tabular-nums"
        self.status.value = f'<span style="{style}">{html.escape(words)}</span>'

    def frame(self) -> None:
        """Compute and draw one frame. Every click counts, and of a drag only its end."""
        changes: list[Change] = []
        while self._changes:
            name, value = self._changes.popleft()
            if value is not None and changes and changes[-1][0] == name:
                changes.pop()
            changes.append((name, value))
        artists = self.advance(changes)
        self.picture = self.screen.draw(artists)
        self.image.value = as_jpeg(self.picture)
        self.receipts.request()

    def _wake(self) -> None:
        if self.task is not None and not self.task.done():
            self.task.get_loop().call_soon_threadsafe(self._woken.set)

    async def _until_a_frame_is_due(self) -> None:
        """Wait for work, and for the browser: frames that queue up there hold up the controls."""
        while (seconds := self.receipts.wait()) or not (self.busy or self._changes):
            self._woken.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds or None):
                    await self._woken.wait()

    async def _run(self) -> None:
        while True:
            await self._until_a_frame_is_due()
            start = time.perf_counter()
            if self.error is not None:
                self.error = None
                self.status.value = ""
            try:
                self.frame()
            except (Exception, KeyboardInterrupt) as error:
                self.error = error
                self.busy = False
                self.say(f"{type(error).__name__}: {error}", alarm=True)
            await asyncio.sleep(max(FRAME - (time.perf_counter() - start), BREATH))

    def start(self) -> None:
        """Start the task, as showing the widget does. It ends when no cell shows the widget."""
        if self not in self._running:
            self._running[self] = {}
            self._woken = asyncio.Event()
            if self.task is not None:  # it was stopped, and says so
                self.status.value = ""
            self.task = asyncio.get_running_loop().create_task(self._run())
        shell = get_ipython()
        if shell is not None:
            cell, run = _this_run()
            self._running[self][cell] = run
            shell.events.register("post_run_cell", _close_the_unseen)

    def close(self) -> None:
        """Stop the task. The last picture stays."""
        self._running.pop(self, None)
        if self.task is not None:
            self.task.cancel()
        self.say("Stopped. Show this again in a cell to go on.")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A widget is tied to its browser, so it cannot be copied or pickled. Keep its picture, "
            "or a dashboard's model and record."
        )

    def __repr__(self) -> str:
        return f"{self.title} (run this cell in JupyterLab to use the controls)"

    def _repr_mimebundle_(self, **options: object) -> dict[str, Any]:
        png = base64.b64encode(as_png(self.picture)).decode()
        bundle = self.widget._repr_mimebundle_() | {"text/plain": repr(self)}
        if hasattr(get_ipython(), "kernel"):
            self.start()
        if "deletedCells" not in _request().get("metadata", {}):  # only JupyterLab sends that
            return bundle | {"image/png": png}
        picture = f'<img src="data:image/png;base64,{png}" alt="{html.escape(self.title)}">'
        caption = "<p>Run this cell to use the controls.</p>"
        display(HTML(f'<div class="nddekit-still">{_STILL_OR_LIVE}{picture}{caption}</div>'))
        return bundle


def _request() -> dict[str, Any]:
    """The message with which the front end asked for the cell that is running."""
    return getattr(get_ipython(), "parent_header", {})


def _this_run() -> tuple[str | None, object]:
    """The cell that is running, if the front end names its cells, and this run of it."""
    request = _request()
    return request.get("metadata", {}).get("cellId"), request.get("header", {}).get("msg_id")


def _close_the_unseen(result: ExecutionResult | None) -> None:
    """A cell that has run again no longer shows what it showed before."""
    cell, run = _this_run()
    for live, cells in list(Live._running.items()):
        if cell is not None and cells.get(cell, run) != run:
            del cells[cell]
            if not cells:
                live.close()
