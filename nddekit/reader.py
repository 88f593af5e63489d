"""Read a table of measurements as people save it, and refuse to guess where it is ambiguous."""

import csv
import io
import os
import re
from datetime import datetime, time, timedelta
from pathlib import Path

import numpy as np
import pandas as pd

MAX_BYTES = 200_000_000
MAX_CELLS = 50_000_000
SAMPLE = 500  # rows from which the layout is decided

_MISSING = {"", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "none"}
_MISSING |= {"#n/a", "#nv", "#div/0!", "#value!", "#num!", "#ref!", "#name?"}
_SPELLINGS = {spell(word) for word in _MISSING for spell in (str, str.upper, str.title)} | {"NaN"}
_NUMBER = {  # by decimal mark; the other mark, a no-break space or an apostrophe groups thousands
    mark: re.compile(
        rf"[-+−]?(?:(?:(?:\d+|[1-9]\d?\d?(?:[{other}\xa0\u202f'’]\d\d\d)+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:e[-+]?\d+)?|inf(?:inity)?)",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}
_CLOCK = re.compile(r"\d+:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?", re.IGNORECASE)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DATE = re.compile(
    rf"(?:\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}|\d{{4}}[-/]\d\d|\d\d?[-. ]+{_MONTH}[-. ]+\d{{2,4}}"
    rf"|{_MONTH}[-. ]+(?:\d\d?,? )?\d{{4}})(?:[T ]+\d\d?:[-+:.\d]+ ?(?:[ap]m|z|utc)?)?",
    re.IGNORECASE,
)
_SUMMARY = re.compile(r"(totals?|sum|mean|average):?", re.IGNORECASE)


def read(
    path: str | os.PathLike[str],
    *,
    sheet: str | int = 0,
    header: int | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    clock: str | None = None,
    encoding: str = "utf-8-sig",
) -> pd.DataFrame:
    """Read a CSV or Excel file of measurements.

    Titles, empty rows and a closing row of totals are left out. Where the file can be read in
    two ways, a ValueError gives the line, the value and the option that settles it.

    Parameters
    ----------
    path
        A text file, or an ``.xlsx`` workbook (which needs openpyxl).
    sheet
        The workbook's sheet, by name or counted from 0.
    header
        The line that holds the column names, counted from 1, or 0 if there is none.
    separator, decimal, dayfirst
        The character between cells, the decimal mark, and whether 01/02/2024 is 1 February.
        By default the file's own contents decide.
    clock
        What a time such as 12:40 is: ``"h:mm"`` or ``"m:ss"``.
    encoding
        Of a text file. Excel's plain "CSV" on Western Windows is ``"cp1252"``.

    Returns
    -------
    pandas.DataFrame
        Numbers as float64 with NaN where missing, dates as datetimes, h:mm:ss as timedeltas,
        and labels as text. Names are in lower case, or ``column_1``, ... without a header.
        Times of day with no date beside them count on past midnight, to 24:00:01 and beyond.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = Path(folder, "pond.csv")
    ...     _ = path.write_text("Pond 3\\n\\nDay;Mass\\n0;1,5\\n1;2,25\\n")
    ...     read(path)
       day  mass
    0  0.0  1.50
    1  1.0  2.25
    """
    path = Path(path).expanduser()
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal is {decimal!r}, but must be "." or ",".')
    if clock not in (None, "h:mm", "m:ss"):
        raise ValueError(f'clock is {clock!r}, but must be "h:mm" or "m:ss".')
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{path.name} has {size:,} bytes; the limit is {MAX_BYTES:,}. Split it.")
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        cells = pd.read_excel(path, sheet, header=None, dtype=object, na_filter=False)
        cells = cells.apply(_spell)
    else:
        cells, separator = _split(path.read_text(encoding=encoding), separator)
    cells.index += 1  # from here on the index is the line number, for messages
    body = _body(cells, header, separator)
    marks = [_marks(column.dropna()) for _, column in body.items()]
    # A column such as 1.234 fits either mark, so the other columns decide.
    proven = {mark for mark in marks if len(mark) == 1}
    usual = proven.pop() if len(proven) == 1 else ""
    table = {}
    for (name, column), mark in zip(body.items(), marks, strict=True):
        given = column.dropna()
        if _share(given, *_NUMBER.values()) >= 0.5:
            plain = separator in (",", " ")  # there a point is a decimal point
            table[name] = _numbers(given, mark, decimal, usual, plain)
        elif _share(given, _DATE) >= 0.5:
            table[name] = _dates(given, dayfirst)
        elif _share(given, _CLOCK) >= 0.5:
            table[name] = _clock(given, clock)
        else:
            table[name] = given.astype(str)
    if not any(_counts_days(name, column) for name, column in table.items()):
        table |= {name: _overnight(c) for name, c in table.items() if c.dtype.kind == "m"}
    return pd.DataFrame(table, index=body.index).reset_index(drop=True)


def _spell(column: pd.Series) -> pd.Series:
    """A workbook's column as text. There a time that runs past 24:00 turns into a date in 1900."""
    timed = any(isinstance(cell, time) for cell in column)

    def spell(cell: object) -> str:
        if timed and isinstance(cell, datetime) and cell.year == 1900:
            cell = cell - datetime(1899, 12, 31)
        if isinstance(cell, timedelta):
            hours, rest = divmod(cell, timedelta(hours=1))
            return f"{hours}{str(rest)[1:]}"
        return f"{cell:.16e}" if isinstance(cell, float) else str(cell)

    return column.map(spell)


def _is_value(cell: object) -> bool:
    patterns = (*_NUMBER.values(), _DATE, _CLOCK)
    return isinstance(cell, str) and any(pattern.fullmatch(cell.strip()) for pattern in patterns)


def _fits(cells: pd.Series, pattern: re.Pattern[str]) -> pd.Series:
    return pd.Series(list(map(bool, map(pattern.fullmatch, cells.to_numpy()))), cells.index, bool)


def _share(cells: pd.Series, *patterns: re.Pattern[str]) -> float:
    """The largest share of the cells that one of the patterns fits; 1 if there are no cells."""
    sample = cells.iloc[:: len(cells) // SAMPLE + 1]
    return max(_fits(sample, pattern).mean() for pattern in patterns) if len(cells) else 1.0


def _require(cells: pd.Series, good: pd.Series, complaint: str) -> None:
    if not good.all():
        line = good.idxmin()
        raise ValueError(f"Line {line}, column {cells.name!r}: {cells[line][:60]!r} {complaint}.")


def _split(text: str, separator: str | None) -> tuple[pd.DataFrame, str]:
    """Cut text into cells, at the separator that turns most of it into numbers and dates."""
    lines = [line.removeprefix("# ").strip(" ") for line in text.split("\n")]  # "# t x" is a header

    def score(candidate: str) -> float:
        sample = (line[:10_000] for line in lines[-SAMPLE:])
        rows = csv.reader(sample, delimiter=candidate, skipinitialspace=True)
        found = sum(len(cell) + 1 for row in rows for cell in row if not cell or _is_value(cell))
        return found * (0.9 if candidate == " " else 1)  # spaces also occur inside titles

    separator = separator or max(",;\t| ", key=score)
    width = 1 + max((line.count(separator) for line in lines), default=0)
    if width * len(lines) > MAX_CELLS:
        raise ValueError(
            f"The table is {len(lines):,} by {width:,}; the limit is {MAX_CELLS:,} cells. Split it."
        )
    options = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    cells = pd.read_csv(
        io.StringIO("\n".join(lines)), sep=separator, names=range(width), dtype=object, **options
    )
    return cells, separator


def _body(cells: pd.DataFrame, header: int | None, separator: str | None) -> pd.DataFrame:
    """The rows of data under their column names, with NaN for missing cells."""
    cells = cells.map(str.strip).astype(object)
    words = cells.mask(cells == "").dropna(how="all").dropna(how="all", axis=1)
    cells = words.mask(words.isin(_SPELLINGS))
    values = cells.loc[(header or 0) + 1 :].head(SAMPLE).map(_is_value).astype(bool)
    rows = values.index[values.any(axis=1)]
    if rows.empty:
        raise ValueError("Found no numbers or dates. Check the file, and its separator= or sheet=.")
    # The data start at the first row with values in all the columns that mostly hold values.
    counts = values.loc[rows].sum()
    measured = counts.index[2 * counts > cells.loc[rows].count()]
    clean = (values.loc[rows, measured] | cells.loc[rows, measured].isna()).all(axis=1)
    first = clean.idxmax() if header is None else rows[0]
    if header is None:
        held = cells.loc[first:].head(SAMPLE).notna().any()
        header = _header(words.loc[: first - 1].tail(SAMPLE), measured, held, separator)
    elif header and header not in words.index:
        raise ValueError(f"header is {header}, but that line is empty. Lines count from 1.")
    cells = cells.loc[first:]
    while len(last := cells.iloc[-1].dropna()) == 1 < len(measured) and not _is_value(last.iloc[0]):
        cells = cells.iloc[:-1]  # a note below the table
    while len(cells) > 1 and any(map(_SUMMARY.fullmatch, cells.iloc[-1].dropna().head(1))):
        cells = cells.iloc[:-1]
    given = words.loc[header].dropna().str.lstrip("# ") if header else pd.Series(dtype=object)
    lower = given.map(str.lower)
    names = lower.mask(lower.duplicated(keep=False), given)  # t and T are different things
    if names.duplicated().any():
        twice = names[names.duplicated()].iloc[0]
        raise ValueError(f"Line {header} names two columns {twice!r}. Rename one of them.")
    used = [key for key in cells if key in names.index or cells[key].notna().any()]
    return cells[used].set_axis(
        [names.get(key, f"column_{i}") for i, key in enumerate(used, 1)], axis=1
    )


def _header(above: pd.DataFrame, measured: pd.Index, held: pd.Series, separator: str | None) -> int:
    """The line of column names among the rows above the data, or 0 if there is none.

    It is the row, in the last unbroken block, that best covers the columns that hold data.
    """
    above = above[~above.map(lambda cell: pd.isna(cell) or cell in _MISSING).all(axis=1)]
    if above.empty:
        return 0
    block = above[(above.index.to_series().diff() != 1).cumsum().pipe(lambda n: n == n.max())]
    units = block.map(lambda cell: pd.isna(cell) or cell[0] + cell[-1] in ("()", "[]")).all(axis=1)
    overhangs = block.loc[:, ~held].notna().any(axis=1)
    filled = (block.loc[:, held].count(axis=1) - overhangs / 2).mask(units, 0)
    line, *rivals = filled.index[filled == filled.max()][::-1]
    row = block.loc[line].dropna()
    if list(row.index) == [above.columns[0]]:  # one cell: a title, or the only column's name
        if len(above.columns) == 1:
            return line
        if separator != "," or len(measured) != 2 or " " in row.iloc[0]:
            return 0
    suspects = block.loc[line:, measured].map(_is_value).any(axis=1)
    if suspects.any():
        line, doubt = suspects.idxmax(), "mixes text and values, so it may be names or faulty data"
    elif measured.max() > row.index.max():
        doubt = "has fewer cells than the data. Is it a title, or are decimal commas being split"
        doubt += ' (then pass separator=";")'
    elif rivals:
        doubt = f"may hold the column names, and so may line {rivals[0]}"
    else:
        return line
    raise ValueError(
        f"Line {line} {list(block.loc[line].dropna())[:8]} {doubt}. Correct it, or pass header= "
        "with the number of the line that holds the names (0 for none)."
    )


def _marks(cells: pd.Series) -> str:
    """The decimal marks with which every cell is a number."""
    return "".join(mark for mark in ".," if all(map(_NUMBER[mark].fullmatch, cells.to_numpy())))


def _numbers(
    cells: pd.Series, marks: str, decimal: str | None, usual: str, plain: bool
) -> pd.Series:
    """Convert a column that fits the decimal `marks`, in a file whose other columns use `usual`."""
    if len(marks) == 2 and not (decimal := decimal or usual):
        marked = cells.str.contains("," if plain else "[.,]")
        _require(cells, ~marked, 'may have decimals or thousands. Pass decimal="." or decimal=","')
    mark = decimal or marks[:1] or max(".,", key=lambda mark: _share(cells, _NUMBER[mark]))
    if mark not in marks:
        complaint = f"is not a number with the decimal mark {mark!r}. Correct it or leave it empty"
        _require(cells, _fits(cells, _NUMBER[mark]), complaint)
    table = str.maketrans("−" + mark, "-.", ".,\xa0\u202f'’".replace(mark, ""))
    spelt = "\n".join(cells.to_numpy()).translate(table).split()
    numbers = pd.Series(list(map(float, spelt)), cells.index, dtype=float)
    if re.search(r"\bdat(e|um)\b", str(cells.name)) and len(cells):
        if cells.str.fullmatch(r"(1[6-9]|20)\d\d[01]\d[0-3]\d").all():
            return pd.to_datetime(cells, format="%Y%m%d")
        if numbers.between(10_000, 80_000).all():  # a spreadsheet's count of days
            return pd.to_datetime(numbers, unit="D", origin="1899-12-30").dt.round("ms")
    return numbers


def _clock(cells: pd.Series, clock: str | None) -> pd.Series:
    """Convert a column of times of day, or of time spans."""
    _require(cells, _fits(cells, _CLOCK), "is not h:mm:ss. Correct it or leave it empty")
    text = cells.str.lower().str.replace(",", ".")
    am, pm, text = text.str.endswith("am"), text.str.endswith("pm"), text.str.rstrip(" apm")
    short = text.str.count(":") == 1
    if clock is None:
        complaint = 'may be hours or minutes. Pass clock="h:mm" or clock="m:ss"'
        _require(cells, ~short | am | pm, complaint)
    spans = pd.to_timedelta(text.mask(short, text + ":00"))
    if clock == "m:ss":
        spans = spans.mask(short & ~am & ~pm, spans / 60)
    noon = pd.Timedelta(hours=12)
    return spans.mask(am, spans % noon).mask(pm, spans % noon + noon)


def _counts_days(name: object, column: pd.Series) -> bool:
    named = re.search(r"\b(date|datum|day|doy)\b", str(name)) and column.dtype.kind != "m"
    return bool(named or column.dtype.kind == "M") and column.nunique() > 1


def _overnight(spans: pd.Series) -> pd.Series:
    """Add a day at each midnight, if these are times of day in order, or in reverse order."""
    day = pd.Timedelta(days=1)
    days = (spans / day).to_numpy()
    unwrapped = np.unwrap(days, period=1)
    steps = np.diff(unwrapped)
    if days.max() >= 1 or min((steps < 0).sum(), (steps > 0).sum()) > 0.1 * len(steps):
        return spans
    midnights = np.rint(unwrapped - days).astype(int)
    return spans + (midnights - midnights.min()) * day


def _dates(cells: pd.Series, dayfirst: bool | None) -> pd.Series:
    """Convert a column, with one order of day and month for all of it. Offsets go to UTC."""
    _require(cells, _fits(cells, _DATE), "is not a date. Correct it or leave it empty")
    parts = cells.str.extract(r"^(\d\d?)([-/.])(\d\d?)\2(\d+)(.*)").dropna()
    iso = cells.copy()
    if len(parts):
        a, b, year = (parts[i].astype(int) for i in (0, 2, 3))
        short = year < 100
        if dayfirst is None and short.any() and a.nunique() < year.nunique():
            _require(cells, ~short, "may start with the year. Write four digits, or pass dayfirst=")
        year = year.mask(short, year + 1900 + 100 * (year < 69))
        if year.max() - year.min() > 90:
            _require(cells, ~short, "does not give its century. Write four-digit years")
        if dayfirst is None:
            dayfirst = bool((a > 12).any() or ((parts[1] == ".").all() and (b <= 12).all()))
            if not dayfirst and (b <= 12).all():
                _require(cells, a == b, "may start with the day or the month. Pass dayfirst=")
        day, month = (parts[0], parts[2]) if dayfirst else (parts[2], parts[0])
        spelt = year.astype(str) + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + parts[4]
        _require(cells, month.astype(int) <= 12, "has its day and month in the other order")
        iso[parts.index] = spelt
    dates = pd.to_datetime(iso, format="mixed", utc=True, errors="coerce")
    _require(cells, dates.notna(), "is not in the calendar. Correct it or leave it empty")
    return dates.dt.tz_localize(None)
