"""Read a table of measurements as people save it, and refuse to guess where it is ambiguous."""

import csv
import io
import os
import re
import warnings
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

MAX_BYTES = 200_000_000
MAX_CELLS = 50_000_000
SAMPLE = 500  # rows from which the layout is decided

_MISSING = {"", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "none"}
_MISSING |= {"#n/a", "#nv", "#div/0!", "#value!", "#num!", "#ref!", "#name?"}
_SPELLINGS = {spell(word) for word in _MISSING for spell in (str, str.upper, str.title)} | {"NaN"}
_NUMBER = {  # by decimal mark; the other mark, a no-break space or an apostrophe groups thousands
    mark: rf"[-+−]?(?:(?:(?:\d+|[1-9]\d?\d?(?:[{other}\xa0\u202f'’]\d\d\d)+)(?:[{mark}]\d*)?"
    rf"|[{mark}]\d+)(?:e[-+]?\d+)?|inf(?:inity)?)"
    for mark, other in (".,", ",.")
}
_CLOCK = r"\d+:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?"
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DATE = (
    rf"(?:\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}|\d{{4}}[-/]\d\d|\d\d?[-. ]+{_MONTH}[-. ]+\d{{2,4}}"
    rf"|{_MONTH}[-. ]+(?:\d\d?,? )?\d{{4}})(?:[T ]+\d\d?:[-+:.\d]+ ?(?:[ap]m|z|utc)?)?"
)
_VALUE = re.compile("|".join([_DATE, _CLOCK, *_NUMBER.values()]), re.IGNORECASE)
_SUMMARY = re.compile(r"(totals?|sum|mean|average):?", re.IGNORECASE)
_PLAIN = (",", " ")  # between these separators a point is a decimal point


def read(
    path: str | os.PathLike[str],
    *,
    sheet: str | int = 0,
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
        A workbook's sheet, by name or counted from 0, and a text file's encoding.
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
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{path.name} has {size:,} bytes; the limit is {MAX_BYTES:,}. Split it.")
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        cells = pd.read_excel(path, sheet, header=None, dtype=object, na_filter=False)
        text = _Text(cells.apply(_spell).to_csv(sep=";", header=False, index=False), ";", header)
    else:
        text = _Text(path.read_text(encoding=encoding), separator, header)
    body, marks = _body(text, header, decimal)
    texts = {name: column.dropna() for name, column in body.items() if column.dtype == object}
    shapes = {name: _shapes(cells) for name, cells in texts.items()}
    usual = _proven({*marks, *map(_marks, shapes.values())})
    table = {name: column.astype(float) for name, column in body.items() if name not in texts}
    for name, cells in texts.items():
        if cells.empty or max(_fits(shapes[name], p).mean() for p in _NUMBER.values()) >= 0.5:
            table[name] = _numbers(cells, shapes[name], decimal, usual, text.separator in _PLAIN)
        elif _fits(shapes[name], _DATE).mean() >= 0.5:
            table[name] = _dates(cells, shapes[name], dayfirst)
        elif _fits(shapes[name], _CLOCK).mean() >= 0.5:
            table[name] = _clock(cells, shapes[name], clock)
        else:
            table[name] = cells.astype(str)
    table = {name: _numbered_dates(name, table[name]) for name in body}
    clocks = [name for name, column in table.items() if column.dtype.kind == "m"]
    days = [column for name, column in table.items() if clocks and _counts_days(name, column)]
    if all(column.nunique() <= 1 for column in days):
        table |= {k: _overnight(texts[k], table[k], overnight, bool(days)) for k in clocks}
    return pd.DataFrame(table, body.index, copy=False).reset_index(drop=True)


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


class _Text:
    """Text in cells, cut at the separator that turns most of it into numbers and dates."""

    def __init__(self, text: str, separator: str | None, header: int | None) -> None:
        self.data = text.removeprefix("# ").replace("\n# ", "\n").encode()  # "# t x" is a header
        tail = [line[:10_000].strip(" ") for line in text[-100 * SAMPLE :].split("\n")[-SAMPLE:]]

        def score(candidate: str) -> float:
            rows = csv.reader(tail, delimiter=candidate, skipinitialspace=True)
            found = sum(len(c) + 1 for row in rows for c in row if not c or _is_value(c))
            return found * (0.9 if candidate == " " else 1)  # spaces also occur inside titles

        self.separator = separator or max(",;\t| ", key=score)
        others = bytes(set(range(256)).difference(f"\n{self.separator}".encode()))
        skeleton = np.frombuffer(self.data.translate(None, others) + b"\n", np.uint8)
        widths = np.diff(np.flatnonzero(skeleton == ord("\n")), prepend=-1)
        self.columns = range(widths.max())
        if widths.max() * len(widths) > MAX_CELLS:
            size = f"{len(widths):,} by {widths.max():,}"
            raise ValueError(f"The table is {size}; the limit is {MAX_CELLS:,} cells. Split it.")
        self.top = self.parse(1, dtype=object, nrows=(header or 0) + 4 * SAMPLE)

    def parse(self, first: int, **options: Any) -> pd.DataFrame:
        """The rows from line `first` on. The index is the line number, for messages."""
        stream = io.BytesIO(self.data)
        for line in range(1, first):  # skiprows= can lose count where a quoted cell spans lines
            for _ in "".join(self.top.loc[line]).split("\n"):
                stream.readline()
        options |= {"keep_default_na": False, "skip_blank_lines": False, "skipinitialspace": True}
        options |= {"float_precision": "round_trip"}
        with warnings.catch_warnings(action="ignore"):  # of mixed columns, and of that option
            cells = pd.read_csv(stream, sep=self.separator, names=self.columns, **options)
        return cells.set_axis(cells.index + first)

    def rows(self, first: int, numeric: set[int], mark: str) -> pd.DataFrame:
        """Those that are not empty. Of the `numeric` columns, pandas converts the plain ones."""
        texts = {key: object for key in self.columns if key not in numeric}
        missing = dict.fromkeys(numeric, _SPELLINGS)
        cells = self.parse(first, dtype=texts, na_values=missing, decimal=mark)
        if faulty := {key for key in numeric if cells[key].dtype.kind not in "if"}:
            return self.rows(first, numeric - faulty, mark)
        cells = cells.apply(_strip)
        if (empty := cells.isna().all(axis=1)).any():  # but a row of NA keeps its place
            initials = self.parse(first, dtype="S1").to_numpy()[:, list(numeric)]
            cells = cells[~empty | (initials != b"").any(axis=1)]
        return cells


def _strip(column: pd.Series) -> pd.Series:
    """Without the spaces around text, and with NaN for an empty cell."""
    if column.dtype != object:
        return column
    return pd.Series([cell.strip() or np.nan for cell in column.to_numpy()], column.index, object)


def _is_value(cell: object) -> bool:
    return bool(_VALUE.fullmatch(str(cell).strip()))


def _body(text: _Text, header: int | None, decimal: str | None) -> tuple[pd.DataFrame, set[str]]:
    """The data under their names, NaN where missing; and the marks of the columns now numeric."""
    words = text.top.apply(_strip).dropna(how="all").dropna(how="all", axis=1)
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
    sample = cells.loc[first:].head(SAMPLE)
    if header is None:
        above = words.loc[: first - 1].tail(SAMPLE)
        header = _header(above, measured, sample.notna().any(), text.separator)
    elif header and header not in words.index:
        raise ValueError(f"header is {header}, but that line is empty. Lines count from 1.")
    given = words.loc[header].dropna().str.lstrip("# ") if header else pd.Series(dtype=object)
    lower = given.map(str.lower)
    names = lower.mask(lower.duplicated(keep=False), given)  # t and T are different things
    if len(twice := names[names.duplicated()]):
        raise ValueError(f"Line {header} names two columns {twice.iloc[0]!r}. Rename one of them.")
    marks = {key: _marks(_shapes(column.dropna())) for key, column in sample.items()}
    # While the mark is unknown, pandas gets one that no number has, and converts whole numbers.
    mark = decimal or _proven({*marks.values()}) or ("." if text.separator in _PLAIN else "\a")
    cells = text.rows(first, {key for key in text.columns if marks.get(key) != ""}, mark)
    cells = cells.apply(lambda c: c.mask(c.isin(_SPELLINGS)) if c.dtype == object else c)
    while len(last := cells.iloc[-1].dropna()) == 1 < len(measured) and not _is_value(last.iloc[0]):
        cells = cells.iloc[:-1]  # a note below the table
    while len(cells) > 1 and any(_SUMMARY.fullmatch(str(c)) for c in cells.iloc[-1].dropna()[:1]):
        cells = cells.iloc[:-1]
    used = [key for key in cells if key in names.index or cells[key].notna().any()]
    labels = [names.get(key, f"column_{i}") for i, key in enumerate(used, 1)]
    converted = {marks[key] for key in marks if cells[key].dtype != object}
    return cells[used].set_axis(labels, axis=1), converted


def _header(above: pd.DataFrame, measured: pd.Index, held: pd.Series, separator: str) -> int:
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


def _shapes(cells: pd.Series) -> pd.Series:
    """The cells with 1 for each digit but 0. Few of these differ, so patterns are tried on few."""
    text = "\0".join(cells.to_numpy()).encode().translate(bytes.maketrans(b"23456789", b"1" * 8))
    codes, shapes = pd.factorize(np.array(text.decode().split("\0")[: len(cells)], object))
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index(shapes, object)), cells.index)


def _fits(shapes: pd.Series, pattern: str) -> pd.Series:
    return shapes.str.fullmatch(pattern, case=False)


def _require(cells: pd.Series, good: pd.Series, complaint: str) -> None:
    if not good.all():
        line = good.idxmin()
        raise ValueError(f"Line {line}, column {cells.name!r}: {cells[line][:60]!r} {complaint}.")


def _marks(shapes: pd.Series) -> str:
    """The decimal marks with which every cell is a number."""
    return "".join(mark for mark in ".," if _fits(shapes, _NUMBER[mark]).all())


def _proven(marks: set[str]) -> str:
    """The one mark that some of the columns demand, if any. It settles a column such as 1.234."""
    return demanded.pop() if len(demanded := marks & {".", ","}) == 1 else ""


def _numbers(
    cells: pd.Series, shapes: pd.Series, decimal: str | None, usual: str, plain: bool
) -> pd.Series:
    """Convert a column, in a file whose other columns have the decimal mark `usual`."""
    marks = _marks(shapes)
    if len(marks) == 2 and not (decimal := decimal or usual):
        clear = _fits(shapes, "[^,]*" if plain else "[^.,]*")
        _require(cells, clear, 'may have decimals or thousands. Pass decimal="." or decimal=","')
    mark = decimal or marks[:1] or max(".,", key=lambda mark: _fits(shapes, _NUMBER[mark]).sum())
    complaint = f"is not a number with the decimal mark {mark!r}. Correct it or leave it empty"
    _require(cells, _fits(shapes, _NUMBER[mark]), complaint)
    table = str.maketrans("−" + mark, "-.", ".,\xa0\u202f'’".replace(mark, ""))
    spelt = "\n".join(cells.to_numpy()).translate(table).split()
    return pd.Series(list(map(float, spelt)), cells.index, float)


def _numbered_dates(name: str, column: pd.Series) -> pd.Series:
    """A column named date may hold 20240131, or a spreadsheet's count of days."""
    if re.search(r"\bdat(e|um)\b", name) and column.dtype == float and column.notna().any():
        given = column.dropna()
        if (given.between(1600_00_00, 2100_00_00) & (given % 1 == 0)).all():
            return pd.to_datetime(given.astype(int).astype(str), format="%Y%m%d")
        if given.between(10_000, 80_000).all():
            return pd.to_datetime(given, unit="D", origin="1899-12-30").dt.round("ms")
    return column


def _clock(cells: pd.Series, shapes: pd.Series, clock: str | None) -> pd.Series:
    """Convert a column of times of day, or of time spans."""
    _require(cells, _fits(shapes, _CLOCK), "is not h:mm:ss. Correct it or leave it empty")
    am, pm, short = (_fits(shapes, pattern) for pattern in (".*am", ".*pm", r"\d+:\d+"))
    if clock is None:
        _require(cells, ~short, 'may be hours or minutes. Pass clock="h:mm" or clock="m:ss"')
    text = "\n".join(cells.to_numpy()).translate(str.maketrans(",", ".", " apmAPM"))
    parts = pd.read_csv(io.BytesIO(text.encode()), sep=":", names=[*"hms"]).set_axis(cells.index)
    minutes = 60 * parts.h.mask(am | pm, parts.h % 12 + 12 * pm) + parts.m
    seconds = minutes * np.where(short & (clock == "m:ss"), 1, 60) + parts.s.fillna(0)
    spans = (seconds * 1e9).round().astype(int).astype("m8[ns]")
    return spans if _fits(shapes, r".*[.,]\d{7}.*").any() else spans.dt.round("us").dt.as_unit("us")


def _counts_days(name: str, column: pd.Series) -> bool:
    named = re.search(r"\b(date|datum|day|doy)\b", name) and column.dtype.kind != "m"
    return bool(named or column.dtype.kind == "M")


def _overnight(cells: pd.Series, spans: pd.Series, told: bool | None, dated: bool) -> pd.Series:
    """Add a day at each midnight, if these are times of day in order, or in reverse order."""
    day = pd.Timedelta(days=1)
    steps = (spans.diff() / day).fillna(0)
    if told is not None:
        return spans + ((steps < 0) & told).cumsum() * day
    small = steps.abs() * day < 0.01 * (spans.max() - spans.min())
    trend = np.sign(steps - steps.round()).sum()  # the shorter way round the clock
    steps[small & (steps * trend < 0)] = 0  # a clock was set, or two rows swapped
    falls, rises, gaps = steps < 0, steps > 0, steps % 1
    if not falls.any() or not day / 24 <= spans.max() < day:
        return spans
    if gaps.max() < 0.5:
        return spans + falls.cumsum() * day
    if len(spans) > 2 and gaps[gaps > 0].min() > 0.5:  # the newest comes first
        return spans + (rises.sum() - rises.cumsum()) * day
    # Times in no order often fall twice running, which a log does not unless it is in reverse.
    log = (falls & falls.shift(fill_value=False)).mean() < 0.1 or 3 * rises.sum() < falls.sum()
    doubt = "is out of order or 12 hours or more after the time above. Add a column of dates, or "
    doubt += "pass overnight=True to start a day wherever the time falls, or False to leave it be"
    _require(cells, (gaps < 0.5) | dated | (not log), doubt)
    return spans


def _dates(cells: pd.Series, shapes: pd.Series, dayfirst: bool | None) -> pd.Series:
    """Convert a column, each distinct day and time of day once. Offsets go to UTC."""
    _require(cells, _fits(shapes, _DATE), "is not a date. Correct it or leave it empty")
    cuts = shapes.map(lambda shape: f"{shape}  :".find(":") - 2).tolist()  # before any hour
    heads = [cell[:cut] for cell, cut in zip(cells.to_numpy(), cuts, strict=True)]
    tails = list(map(str.removeprefix, cells.to_numpy(), heads))
    (day, days), (hour, hours) = (pd.factorize(np.array(half, object)) for half in (heads, tails))
    firsts = cells[~pd.Index(day).duplicated()]
    days = _year_first(firsts, pd.Series(days, firsts.index).str.rstrip("Tt "), dayfirst)
    options = {"format": "mixed", "utc": True, "errors": "coerce"}
    times = pd.to_datetime(["1970-01-01 " + text.lstrip("Tt ") for text in hours], **options)
    spans = times.tz_localize(None) - np.datetime64("1970-01-01")
    dates = pd.to_datetime(list(days), **options).tz_localize(None)[day] + spans[hour]
    dates = dates.to_series(cells.index)
    _require(cells, dates.notna(), "is not in the calendar. Correct it or leave it empty")
    return dates


def _year_first(cells: pd.Series, days: pd.Series, dayfirst: bool | None) -> pd.Series:
    """Spell the cells' days anew, with one order of day and month for all of them."""
    parts = days.str.extract(r"^(\d\d?)([-/.])(\d\d?)\2(\d+)").dropna()
    a, b, year = (parts[i].astype(int) for i in (0, 2, 3))
    short = year < 100
    if dayfirst is None and a.nunique() < year.nunique():
        _require(cells, ~short, "may start with the year. Write four digits, or pass dayfirst=")
    year = year.mask(short, year + 1900 + 100 * (year < 69))
    if year.max() - year.min() > 90:
        _require(cells, ~short, "does not give its century. Write four-digit years")
    if dayfirst is None:
        dayfirst = bool((a > 12).any() or ((parts[1] == ".").all() and (b <= 12).all()))
        if not dayfirst and (b <= 12).all():
            _require(cells, a == b, "may start with the day or the month. Pass dayfirst=")
    day, month = (a, b) if dayfirst else (b, a)
    _require(cells, month <= 12, "has its day and month in the other order")
    days[parts.index] = list(map("{}-{:02}-{:02}".format, year, month, day))
    return days
