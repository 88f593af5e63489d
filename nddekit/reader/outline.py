"""Find the column names and the data among titles, units, comments, totals and notes."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice

import numpy as np
import pandas as pd

from .cells import MISSING, SAMPLE, is_value, is_word
from .text import Text

TOP = 2000  # rows in which the start of the table is sought
FEW_ROWS = 4  # fewer show no pattern from which the first could stand apart
_SUMMARY = re.compile(r"(totals?|sum|mean|average):?", re.IGNORECASE)
_UNDER_A_NAME = re.compile(r"\(.*\)|\[.*\]|[-=:]+")  # a unit, or a rule


def find_table(text: Text, header: int | None) -> tuple[int, list[int]]:
    """The line of the column names, or 0 if there is none, and the lines of the data."""
    if header and header not in text.filled:
        raise ValueError(f"header is {header}, but that line is empty. Lines count from 1.")
    body = [n for n in text.filled if n not in text.comments and n > (header or 0)]
    found = ((n, {k for k, c in text.row(n).items() if is_value(c)}) for n in body[:TOP])
    values = dict(islice(((n, columns) for n, columns in found if columns), SAMPLE))
    if not values:
        raise ValueError(
            "Found no numbers or dates outside comments. Check the file, and its separator= and "
            "encoding=, or its sheet=."
        )
    words = {
        n: {k for k, cell in text.row(n).items() if k not in columns and cell not in MISSING}
        for n, columns in values.items()
    }
    votes = Counter(k for columns in values.values() for k in columns)
    votes.subtract(k for columns in words.values() for k in columns)
    measured = {k for k, lead in votes.items() if lead > 0} or set(votes)  # they mostly hold values

    if header is None:
        # A row is surely data once it has two values, and no word, in the measured columns.
        sure = max(
            values, key=lambda n: (not words[n] & measured, min(2, len(values[n] & measured)))
        )
        held = Counter(k for n in values if n >= sure for k in text.row(n))
        usual = {k for k in measured if 2 * held[k] > max(held.values())}
        header = _find_header(text, sure, usual or measured, set(held))
        if not header:
            _require_no_labels(text, list(values))
    del body[: body.index(min(n for n in values if n > header))]
    while len(body) > 1 and _is_footer([*text.row(body[-1]).values()] or [""], len(measured)):
        body.pop()
    return header, body


def _require_no_labels(text: Text, lines: list[int]) -> None:
    """Refuse a first row of rising numbers that stands apart, as 0,1,2 does in pandas' files."""
    if len(lines) < FEW_ROWS:
        return
    top, *below = map(text.row, lines)
    column = min(below[0])
    labels = _numbers(top.values())
    times = _numbers(row.get(column, "") for row in [top, *below])
    if len(labels) < 2 or not (np.diff(labels) > 0).all() or not (np.diff(times[1:]) > 0).all():
        return
    counting = [*top.values()] == [*map(str, range(len(top)))]
    gaps = np.diff(times)
    breaks_step = np.allclose(gaps[1:], gaps[1]) and not np.isclose(gaps[0], gaps[1])
    if column not in top or (counting and (gaps[0] <= 0 or breaks_step)):
        raise ValueError(
            f"Line {lines[0]} {[*top.values()][:8]} holds only numbers, but they look like column "
            f"names. Pass header={lines[0]} if they are, and header=0 if they are data."
        )


def _numbers(cells: Iterable[str]) -> np.ndarray:
    """The cells as plain numbers, with NaN for any others."""
    return pd.to_numeric(np.array([cell.replace(",", ".") for cell in cells], object), "coerce")


def _is_footer(cells: list[str], measured: int) -> bool:
    """Whether the last row is a total or a note."""
    prose = len(cells) == 1 or not re.search(r"\d", "".join(cells))
    return bool(_SUMMARY.fullmatch(cells[0])) or (measured > 1 and prose and is_word(cells[0]))


def _find_header(text: Text, sure: int, measured: set[int], held: set[int]) -> int:
    """Of the last unbroken block of words above the data, the row that covers the most columns."""
    above = {n: text.row(n) for n in range(1, sure) if text.row(n)}
    worded = []
    mixed = []
    for n, row in above.items():
        cells = [row[k] for k in measured & row.keys()]
        if any(map(is_value, cells)):
            if any(map(is_word, cells)) and n not in text.comments:
                mixed.append(n)
        elif not all(cell in MISSING or _UNDER_A_NAME.fullmatch(cell) for cell in row.values()):
            worded.append(n)

    def cover(n: int) -> tuple[int, bool, bool]:
        return len(above[n].keys() & held), above[n].keys() <= held, n not in text.comments

    last_gap = max(n for n in range(max(worded, default=1)) if n not in above)
    block = [n for n in reversed(worded) if n > last_gap]
    header = max(block, key=cover, default=0)
    if header and list(above[header]) == [min(held)] and len(held) > 1:
        # One cell is a title, unless it may be the name of one column of numbers such as 1,5.
        one_word = " " not in above[header][min(held)]
        header = header if one_word and text.separator == "," and len(measured) == 2 else 0
    rivals = [n for n in block if header and n != header and cover(n) == cover(header)]

    if not header and mixed:
        header = mixed[-1]
        doubt = "mixes text and values, so it may be names or faulty data"
    elif header and max(measured) > max(above[header]):
        commas = ', or decimal commas are being split (then pass separator=";")'
        doubt = "has fewer cells than the data. It may be a title, or lack a name for the first "
        doubt += "column, as R writes row names" + (commas if text.separator == "," else "")
    elif rivals:
        doubt = f"may hold the column names, and so may line {rivals[0]}"
    else:
        return header
    raise ValueError(
        f"Line {header} {list(above[header].values())[:8]} {doubt}. Correct it, or pass header= "
        "with the number of the line that holds the names (0 for none)."
    )
