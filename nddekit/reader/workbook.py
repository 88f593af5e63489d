"""Cut a sheet of an Excel workbook into rows of cells."""

from contextlib import closing
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile

from nddekit.checks import require_known

from .cells import require_size
from .text import joined

if TYPE_CHECKING:
    from openpyxl import Workbook

DAY_ZERO = datetime(1899, 12, 31)  # a time past 24:00 is stored as a day after this one


class Sheet:
    """A sheet's `name` and `text`, and the names of the `others` that are visible and not empty."""

    def __init__(self, path: Path, sheet: str | int, decimal: str) -> None:
        with closing(_open(path, stored=False)) as book:
            shown = [page.title for page in book.worksheets if page.sheet_state == "visible"]
            is_position = isinstance(sheet, int) and -len(shown) <= sheet < len(shown)
            self.name = shown[int(sheet)] if is_position else str(sheet)
            require_known(self.name, [page.title for page in book.worksheets], "sheet")
            self.others = [n for n in shown if n != self.name and any(map(any, book[n].values))]
            grid = _grid(book, self.name)
        formulas = [cell for row in grid for cell in row if cell.data_type == "f"]
        if formulas:
            with closing(_open(path, stored=True)) as book:
                grid = _grid(book, self.name)
        for formula in formulas:
            result = grid[formula.row - 1][formula.column - 1]
            if result.value is None and result.data_type != "str":  # "str" is a result of ""
                raise ValueError(
                    f"Cell {formula.coordinate} of sheet {self.name!r} is a formula with no stored "
                    "value. Open the workbook in Excel or LibreOffice, and save it again."
                )
        width = max(map(len, grid), default=0)
        require_size(len(grid), width)
        timed = {k for row in grid for k, cell in enumerate(row) if isinstance(cell.value, time)}
        rows = ([_spell(c.value, k in timed, decimal) for k, c in enumerate(row)] for row in grid)
        self.text = joined(row + [""] * (width - len(row)) for row in rows)


def _open(path: Path, stored: bool) -> "Workbook":
    """The workbook with its formulas, or with the values that were `stored` for them."""
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise ImportError("Reading a workbook needs openpyxl: pip install openpyxl") from None
    try:
        return load_workbook(path, read_only=True, data_only=stored)
    except (BadZipFile, KeyError):
        raise ValueError(
            f"{path.name} is not an Excel workbook, or is damaged or has a password. Save it again "
            "as .xlsx or as CSV."
        ) from None


def _grid(book: "Workbook", name: str) -> list[tuple]:
    book[name].reset_dimensions()  # some programs state a wrong size, which would cut rows off
    return list(book[name].rows)


def _spell(value: object, among_times: bool, decimal: str) -> str:
    """A cell as text that can be read in only one way."""
    if among_times and isinstance(value, datetime) and value.year == 1900:
        value = value - DAY_ZERO
    if isinstance(value, timedelta):
        hours, rest = divmod(value, timedelta(hours=1))
        return str(hours) + str(rest).removeprefix("0")
    if isinstance(value, float):
        digits = repr(value).replace(".", decimal)
        return digits + "0" if digits[-4:-3] == decimal and "e" not in digits else digits  # 1.2340
    return "" if value is None else str(value)
