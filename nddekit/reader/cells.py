"""What a cell of text may hold. A column of cells is a Series, indexed by line number."""

import re

import pandas as pd

MAX_CELLS = 50_000_000
SAMPLE = 100  # rows from which the form of a file or a column is decided

_GAPS = "- -- – — . ? na n/a n.a. NaN NaT null none #n/a #nv #div/0! #value! #num! #ref! #name?"
MISSING = {spell(gap) for gap in _GAPS.split() for spell in (str, str.lower, str.upper, str.title)}
MISSING.add("")

GROUPING = " \xa0\u202f'’"  # between thousands, as is the mark that is not the decimal mark
NUMBER = {
    mark: re.compile(
        rf"[-+−]?(?:(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+−]?\d+)?|inf(?:inity)?"
        rf"|[1-9]\d?\d?(?:[{other}{GROUPING}]\d\d\d)+(?:[{mark}]\d*)?)",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}
CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-6]\d(?:[.,]\d+)?))?(?:\s?([aApP])[mM])?")
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]{0,6}"
_DAYS = (
    *(rf"\d{{1,4}}[{gap}]\d\d?[{gap}]\d{{1,4}}" for gap in "-/."),  # 2024-01-31, 1/31/24
    r"\d{4}[-/]\d\d",  # 2024-01
    rf"\d\d?[-. ]+{_MONTH}[-. ]+\d{{2,4}}",  # 31 Jan 2024
    rf"{_MONTH}[-. ]+(?:\d\d?,? )?\d{{4}}",  # Jan 31, 2024
)
OFFSET = re.compile(r"(?:UTC|GMT)?([-+])(\d\d?):?(\d\d)?")
_ZONE = rf"{OFFSET.pattern}|[zZ]|[A-Z]{{2,4}}[TCK]|\w+/\w+"
DAY = re.compile(f"({'|'.join(_DAYS)})")
TIME = re.compile(rf"(?P<time>{CLOCK.pattern}) ?(?P<zone>{_ZONE})?")
DATE = re.compile(rf"{DAY.pattern}(?:[T, ]+{TIME.pattern})?")
_ANY_NUMBER = re.compile("|".join(p.pattern for p in NUMBER.values()), re.IGNORECASE)


def is_number(cell: str) -> bool:
    """Whether a cell is a number, with either decimal mark."""
    return bool(_ANY_NUMBER.fullmatch(cell))


def is_value(cell: str) -> bool:
    """Whether a cell is a number, a date or a time."""
    return bool(_ANY_NUMBER.fullmatch(cell) or DATE.fullmatch(cell) or CLOCK.fullmatch(cell))


def is_word(cell: str) -> bool:
    """Whether a cell is neither a value nor a gap."""
    return cell not in MISSING and not is_value(cell)


def require(cells: pd.Series, good: pd.Series, complaint: str) -> None:
    """Refuse the first cell that is not good, naming its line and column."""
    if not good.all():
        line = good.astype(bool).idxmin()
        raise ValueError(f"Line {line}, column {cells.name!r}: {cells[line][:60]!r} {complaint}.")


def require_size(rows: int, columns: int) -> None:
    """Refuse a table that would exhaust the memory."""
    if rows * columns > MAX_CELLS:
        raise ValueError(
            f"The table is {rows:,} by {columns:,}; the limit is {MAX_CELLS:,} cells. Split it."
        )
