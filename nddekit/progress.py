"""One progress bar for all slow work."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class _NotebookLine:
    """A stream that shows its latest line in one output of the cell, and leaves that empty."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self.handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        line = text.strip()
        if line and self.handle is None:
            self.handle = display(display_id=True)
        if self.handle is not None:
            self.handle.update({"text/plain": line} if line else {}, raw=True)


def progress(items: Iterable | None = None, label: str = "", total: int | None = None) -> tqdm:
    """A tqdm bar that appears after a second and vanishes at the end.

    It is drawn in notebooks and terminals, and never in a log or a notebook's stored output.

    >>> sum(progress(range(4), "adding"))
    6
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    place: dict[str, Any] = {"disable": None}
    if hasattr(shell, "kernel"):
        place = {"file": _NotebookLine(), "ncols": 90, "position": 0}
    return tqdm(items, label, total, leave=False, delay=1.0, mininterval=0.2, **place)
