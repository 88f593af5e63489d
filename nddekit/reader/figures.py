"""Convert columns of numbers, with either decimal mark and with marks between thousands."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from .cells import GROUPING, NUMBER, is_number, require


def decimal_mark(cells: Iterable[str]) -> str:
    """The mark of the first number that can be read with only one, or "" if there is none."""
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark, pattern in NUMBER.items() if pattern.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
    return ""


def numbers(cells: pd.Series, mark: str, doubtful: str) -> pd.Series:
    """Convert a column with its decimal mark. Without one, a `doubtful` mark is refused."""
    if not mark:
        clear = cells.map(lambda cell: not (set(cell) & set(doubtful) and is_number(cell)))
        require(cells, clear, 'may have decimals or thousands. Pass decimal="." or decimal=","')
        mark = "."
    complaint = f"is not a number with the decimal mark {mark!r}. Correct it or leave it empty"
    require(cells, cells.map(NUMBER[mark].fullmatch).notna(), complaint)
    to_plain = str.maketrans("−" + mark, "-.", GROUPING + ".,".replace(mark, ""))
    return pd.Series(np.array("\n".join(cells).translate(to_plain).split(), float), cells.index)
