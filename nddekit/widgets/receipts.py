"""Knowing when the browser has caught up, with no JavaScript of our own."""

import time
from collections.abc import Callable

import ipywidgets

PATIENCE = 5.0  # seconds, after which a receipt counts as lost, as when a tab is closed


class Receipts:
    """A number goes out behind each frame, and a link in the browser sends it back.

    Until the first one comes back there may be no browser at all, so nothing waits.
    """

    def __init__(self, on_arrival: Callable[[], None]) -> None:
        self.sent = ipywidgets.IntText(1)
        self.returned = ipywidgets.IntText(0)
        self.returned.observe(lambda change: on_arrival(), "value")
        self._link = ipywidgets.jsdlink((self.sent, "value"), (self.returned, "value"))
        self._deadline = 0.0

    def request(self) -> None:
        """Ask for a receipt of everything that has been sent so far."""
        self._deadline = time.monotonic() + PATIENCE
        self.sent.value += 1

    def wait(self) -> float:
        """How many more seconds to wait for the last receipt: 0 if the next frame may go."""
        if self.returned.value in (0, self.sent.value):
            return 0.0
        return max(0.0, self._deadline - time.monotonic())
