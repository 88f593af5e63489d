"""`nk.read`: from a file to named columns of numbers, dates, times and text."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from . import figures, times
from .cells import CLOCK, DATE, MISSING, SAMPLE, is_number, is_word, require
from .outline import find_table
from .text import Text
from .workbook import Sheet

MAX_BYTES = 200_000_000


def read(
    path: str | os.PathLike[str],
    *,
    sheet: str | int | None = None,
    header: int | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    clock: str | None = None,
    overnight: bool | None = None,
    encoding: str = "utf-8-sig",
) -> pd.DataFrame:
    """Read a text file or an ``.xlsx`` workbook of measurements, without its titles and totals.

    Numbers become float64, dates datetimes, and h:mm:ss timedeltas. Names are in lower case. Where
    the file can be read in two ways, a ValueError gives the line and the option that settles it.

    Parameters
    ----------
    sheet, encoding
        A workbook's sheet, by name or counted from 0 among the visible, and a text file's encoding.
    header
        The line that holds the column names, counted from 1, or 0 if there is none.
    separator, decimal, dayfirst
        The character between cells, the decimal mark, and whether 01/02/2024 is 1 February.
    clock, overnight
        Whether 12:40 is ``"h:mm"`` or ``"m:ss"``, and whether each time of day that is earlier
        than the one above it starts the next day.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "pond.csv").write_text("Pond 3\\n\\nDay;Mass\\n0;1,5\\n1;2,25\\n")
    ...     read(Path(folder, "pond.csv")).to_dict("list")
    {'day': [0.0, 1.0], 'mass': [1.5, 2.25]}
    """
    path = Path(path).expanduser()
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal is {decimal!r}, but must be "." or ",".')
    if clock not in (None, "h:mm", "m:ss"):
        raise ValueError(f'clock is {clock!r}, but must be "h:mm" or "m:ss".')
    if separator is not None and len(separator) != 1:
        raise ValueError(
            f'separator is {separator!r}, but must be one character; " " is any space.'
        )
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{path.name} has {size:,} bytes; the limit is {MAX_BYTES:,}. Split it.")
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
        raise ValueError(
            f"{path.suffix} files cannot be read. Save {path.name} as .xlsx or as CSV."
        )

    options = _Options(header, decimal, dayfirst, clock, overnight)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return _read_sheet(Sheet(path, sheet or 0, decimal or "."), sheet is not None, options)
    try:
        lines = path.read_text(encoding=encoding).split("\n")
    except UnicodeDecodeError as error:
        error.reason = (
            f'{path.name} has another encoding. Save it as "CSV UTF-8", or pass its encoding=: '
            'Excel on Western Windows writes "cp1252" for CSV and "utf-16" for Unicode text'
        )
        raise
    return _read_text(Text(lines, separator), options)


class _Options(NamedTuple):
    header: int | None
    decimal: str | None
    dayfirst: bool | None
    clock: str | None
    overnight: bool | None


def _read_sheet(sheet: Sheet, chosen: bool, options: _Options) -> pd.DataFrame:
    """A first sheet may be a cover note, so its faults also name the other sheets."""
    unsure = not chosen and sheet.others
    try:
        table = _read_text(sheet.text, options)
        if unsure and min(table.select_dtypes(["number", "datetime", "timedelta"]).shape) < 2:
            raise ValueError("Found no table of measurements.")
    except ValueError as error:
        others = f" Pass sheet= to confirm it, or to read one of {sheet.others}." if unsure else ""
        raise ValueError(f"{error} This is in the sheet {sheet.name!r}.{others}") from None
    return table


def _read_text(text: Text, options: _Options) -> pd.DataFrame:
    header, body = find_table(text, options.header)
    doubtful = "," if text.separator in ", " else ".,"  # no one groups by points between these
    if text.spaced:
        text.line_up(header, body)

    # The first rows show which columns hold numbers, and often the decimal mark.
    sample = pd.DataFrame(map(text.row, body[:SAMPLE]), dtype=object).fillna("")
    numeric = [k for k in sample.columns if any(map(is_number, sample[k]))]
    marks = {figures.decimal_mark(sample[k]) for k in numeric} - {""}
    usual = options.decimal or (min(marks) if len(marks) == 1 else "")
    grid = text.cells(body, numeric, usual or ("" if "." in doubtful else "."))

    columns = _name_columns(text, header, grid)
    table = {name: _convert(cells, usual, doubtful, options) for name, cells in columns.items()}
    _count_midnights(table, columns, options.overnight)
    return pd.DataFrame(table, grid.index, copy=False).reset_index(drop=True)


def _tidy(text: str) -> str:
    """Text as it would be typed, so that names and labels that look alike are equal."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def _name_columns(text: Text, header: int, grid: pd.DataFrame) -> dict[str, pd.Series]:
    """The cells of each column under its name, without the gaps."""
    given = {k: _tidy(name) for k, name in text.row(header).items()}
    lower = Counter(name.lower() for name in given.values())
    room = text.width(header) if header else grid.shape[1]
    columns: dict[str, pd.Series] = {}
    for k, cells in grid.reindex(columns=range(max(room, grid.shape[1]))).items():
        cells = cells.dropna()
        if cells.dtype.kind not in "iuf":
            cells = pd.Series([str(cell).strip() for cell in cells.to_numpy()], cells.index, object)
            cells = cells[~cells.isin(MISSING)]
        if k not in given and cells.empty:
            continue
        name = given.get(k, f"column_{len(columns) + 1}")
        cells.name = name.lower() if lower[name.lower()] == 1 else name  # t and T are two things
        if cells.name in columns:
            raise ValueError(f"Line {header} names two columns {name!r}. Rename one of them.")
        if k >= room:
            stray = "lies beyond the last name. Look for a stray separator, as in a number 1,5"
            require(cells.astype(str), cells.astype(str).map(is_word), stray)
        columns[cells.name] = cells
    return columns


def _convert(cells: pd.Series, usual: str, doubtful: str, options: _Options) -> pd.Series:
    """A column as what most of its cells are. The `usual` mark settles a number like 1.234."""

    def mostly(test: Callable[[str], object]) -> bool:
        sample = cells.to_numpy()[:: 1 + len(cells) // SAMPLE]
        return 2 * sum(bool(test(cell)) for cell in sample) >= len(sample)

    if cells.dtype != object:
        column = cells.astype(float)
    elif mostly(is_number):
        mark = options.decimal or figures.decimal_mark(cells) or usual
        column = figures.numbers(cells, mark, doubtful)
    elif mostly(DATE.fullmatch):
        return times.dates(cells, options.dayfirst)
    elif mostly(CLOCK.fullmatch):
        return times.spans(cells, options.clock)
    else:
        return cells.map(_tidy).astype(str)
    named_date = re.search(r"\b(date|datum|datetime)\b", str(cells.name))
    return times.numbered_dates(column) if named_date and len(column) else column


def _count_midnights(
    table: dict[str, pd.Series], columns: dict[str, pd.Series], overnight: bool | None
) -> None:
    """Let times of day run on past midnight, unless another column counts the days."""
    clocks = [name for name, column in table.items() if column.dtype.kind == "m"]
    days = [
        column
        for name, column in table.items()
        if name not in clocks
        and (column.dtype.kind == "M" or re.search(r"\b(date|datum|day|doy)\b", name))
    ]
    if clocks and all(column.nunique() <= 1 for column in days):
        for name in clocks:
            table[name] = times.past_midnight(columns[name], table[name], overnight, bool(days))
