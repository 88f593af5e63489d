"""Convert columns of dates and of clock times."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from .cells import CLOCK, DAY, OFFSET, TIME, require

ONE_DAY = pd.Timedelta(days=1)
_YEAR_LAST = r"^(\d\d?)([-/.])(\d\d?)\2(\d+)"
PIVOT_YEAR = 69  # as in POSIX, 68 is 2068 and 69 is 1969


def _parts(cells: pd.Series, pattern: re.Pattern[str], kind: str) -> pd.DataFrame:
    parts = cells.str.extract(f"^(?:{pattern.pattern})$")
    require(cells, parts.iloc[:, 0].notna(), f"is not {kind}. Correct it or leave it empty")
    return parts


def spans(cells: pd.Series, clock: str | None) -> pd.Series:
    """Convert times of day, or time spans. `clock` says what 12:40 is."""
    parts = _parts(cells, CLOCK, "h:mm:ss")
    short = parts[2].isna() & parts[3].isna()  # it has no seconds, and no AM or PM
    if clock is None:
        require(cells, ~short, 'may be hours or minutes. Pass clock="h:mm" or clock="m:ss"')
    times = _seconds(parts)
    return times.mask(short & (clock == "m:ss"), times / 60)


def _seconds(parts: pd.DataFrame) -> pd.Series:
    """The time spans that the groups of `CLOCK` spell."""
    hour, minute, second, half = (part for _, part in parts.items())
    hours = hour.astype(float)
    hours = hours.mask(half.notna(), hours % 12 + 12 * half.isin(["p", "P"]))
    seconds = second.fillna("0").str.replace(",", ".").astype(float)
    nanoseconds = (1e9 * (3600 * hours + 60 * minute.astype(float) + seconds)).round()
    times = nanoseconds.astype("int64").astype("m8[ns]")
    # Dates in nanoseconds reach back only to 1677, so a coarser unit is used where it will do.
    return times if (nanoseconds % 1000).any() else times.dt.as_unit("us")


def dates(cells: pd.Series, dayfirst: bool | None) -> pd.Series:
    """Convert dates, with or without times. Offsets go to UTC."""
    iso = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    if iso.notna().all() and min(map(len, cells.to_numpy())) >= len("2024-01"):
        return iso.dt.tz_localize(None)
    halves = pd.DataFrame(map(_day_and_time, cells.to_numpy()), cells.index, dtype=object)
    days = _once_each(halves[0].rename(cells.name), lambda days: _days(days, dayfirst))
    times = _once_each(halves[1].rename(cells.name), _times_of_day)
    return days + times


def _day_and_time(cell: str) -> tuple[str, str]:
    hour = cell.find(":") - 2
    return (cell, "0:00") if hour < 0 else (cell[:hour].rstrip("T, "), cell[hour:].lstrip("T "))


def _once_each(cells: pd.Series, convert: Callable[[pd.Series], pd.Series]) -> pd.Series:
    """Days and times of day repeat, so only the distinct ones are converted."""
    return convert(cells.drop_duplicates()).iloc[cells.factorize()[0]].set_axis(cells.index)


def _days(cells: pd.Series, dayfirst: bool | None) -> pd.Series:
    _parts(cells, DAY, "a date")
    days = pd.to_datetime(_year_first(cells, dayfirst), format="mixed", errors="coerce")
    require(cells, days.notna(), "is not in the calendar. Correct it or leave it empty")
    return days


def _times_of_day(cells: pd.Series) -> pd.Series:
    parts = _parts(cells, TIME, "a time of day")
    times = _seconds(parts.iloc[:, 1:5])
    require(cells, times <= ONE_DAY, "is not a time of day. Correct it")
    return times - _offsets(cells, parts["zone"].fillna(""))


def _offsets(cells: pd.Series, zones: pd.Series) -> pd.Series:
    """How far each zone is ahead of UTC. A name such as CST has several meanings, so it gives 0."""
    minutes = dict.fromkeys(["Z", "z", "UTC", "GMT"], 0)
    for zone in zones.unique():
        if offset := OFFSET.fullmatch(zone):
            sign, hour, minute = offset.groups("0")
            minutes[zone] = int(sign + "1") * (60 * int(hour) + int(minute))
    if not zones.isin(minutes).all():
        complaint = "changes the time zone. Write each zone as an offset, such as +01:00"
        require(cells, zones == zones.iloc[0], complaint)
    return (60 * zones.map(minutes).fillna(0)).astype("int64").astype("m8[s]")


def _year_first(days: pd.Series, dayfirst: bool | None) -> pd.Series:
    """Spell days such as 1/2/24 anew, with one order of day and month for all of them."""
    parts = days.str.extract(_YEAR_LAST).dropna()
    left, middle, year = (parts[k].astype(int) for k in (0, 2, 3))
    whole = year >= 100
    if dayfirst is None and left.nunique() < year.nunique():
        require(days, whole, "may start with the year. Write four digits, or pass dayfirst=")
    year = year.where(whole, year + np.where(year < PIVOT_YEAR, 2000, 1900))
    if year.max() - year.min() > 90:  # the years lie on both sides of the pivot
        require(days, whole, "does not give its century. Write four-digit years")
    if dayfirst is None:
        dotted = (parts[1] == ".").all()  # only countries that put the day first write 1.2.2024
        dayfirst = bool((left > 12).any() or (dotted and (middle <= 12).all()))
        if not dayfirst and (middle <= 12).all():
            require(days, left == middle, "may start with the day or the month. Pass dayfirst=")
    day, month = (left, middle) if dayfirst else (middle, left)
    require(days, month <= 12, "has its day and month in the other order")
    spelt = days.copy()
    spelt[parts.index] = list(map("{}-{:02}-{:02}".format, year, month, day))
    return spelt


def numbered_dates(column: pd.Series) -> pd.Series:
    """Convert 20240131, or a spreadsheet's count of days (1927 to 2119). Leave other numbers."""
    if (column.between(1600_00_00, 2100_00_00) & (column % 1 == 0)).all():
        return pd.to_datetime(column.astype(int).astype(str), format="%Y%m%d")
    if column.between(10_000, 80_000).all():
        return pd.to_datetime(column, unit="D", origin="1899-12-30").dt.round("ms")
    return column


def past_midnight(cells: pd.Series, times: pd.Series, told: bool | None, dated: bool) -> pd.Series:
    """Add a day at each midnight, if these are times of day in order, or in reverse order."""
    steps = (times.diff() / ONE_DAY).fillna(0)
    if told is not None:
        return times + ((steps < 0) & told).cumsum() * ONE_DAY
    # A small step against the trend is a clock that was set, or two rows that were swapped.
    trend = np.sign(steps - steps.round()).sum()
    small = steps.abs() * ONE_DAY < (times.max() - times.min()) / 100
    steps[small & (steps * trend < 0)] = 0
    falls = steps < 0
    rises = steps > 0
    if not falls.any() or not ONE_DAY / 24 <= times.max() < ONE_DAY:
        return times
    gaps = steps % 1  # in days, if time runs forward
    if gaps.max() < 0.5:
        return times + falls.cumsum() * ONE_DAY
    if len(times) > 2 and gaps[gaps > 0].min() > 0.5:  # the newest comes first
        return times + (rises.sum() - rises.cumsum()) * ONE_DAY
    # Times in no order often fall twice running, which a log does not unless it is in reverse.
    twice = falls & falls.shift(fill_value=False)
    if not dated and (twice.mean() < 0.1 or 3 * rises.sum() < falls.sum()):
        require(
            cells,
            gaps < 0.5,
            "is out of order or 12 hours or more after the time above. Add a column of dates, or "
            "pass overnight=True to start a day wherever the time falls, or False to leave it be",
        )
    return times
