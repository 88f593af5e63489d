import re
from datetime import datetime, time, timedelta
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nddekit.reader import read

CLEAN = "date,count,temp\n2024-01-02,1200,20.5\n2024-01-13,980,-3.25\n2024-02-01,12500,\n"
DATES = [datetime(2024, 1, 2), datetime(2024, 1, 13), datetime(2024, 2, 1)]
NUMBERS = [[1200, 20.5], [980, -3.25], [12500, np.nan]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def dated(spelling):
    text = CLEAN
    for date in DATES:
        text = text.replace(f"{date:%Y-%m-%d}", date.strftime(spelling))
    return text


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "a.csv").write_bytes(text.encode(options.get("encoding", "utf-8")))
        return read(tmp_path / "a.csv", **options)

    return load


def assert_clean(table, names=("date", "count", "temp")):
    assert tuple(table.columns) == names
    assert list(table[names[0]]) == DATES
    np.testing.assert_array_equal(table.iloc[:, 1:].to_numpy(), NUMBERS)


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1200", "1.200").replace("12500", "12.500"),
    "thousands commas": CLEAN.replace("1200", '"1,200"').replace("12500", '"12,500"'),
    "no-break spaces": GERMAN.replace("12500", "12\xa0500"),
    "typographic minus": CLEAN.replace("-3", "−3"),
    "missing spelt out": CLEAN.replace("12500,", "12500,N/A"),
    "capitals": CLEAN.upper(),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Pond 3, north side\n\n" + CLEAN,
    "title with no gap": "Pond 3, north side, May, June\n" + CLEAN,
    "export details": "Exported,2024-03-01\nRate,10\n" + CLEAN,
    "commented header": "# " + CLEAN,
    "units": CLEAN.replace("temp\n", "temp\n(day),(1),(°C)\n"),
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "empty columns": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "a rule under the names": CLEAN.replace("temp\n", "temp\n---,---,---\n"),
    "rows commented out": CLEAN.replace("\n2024", "\n#2023-05-05,9,9\n2024") + "# 2025-01-01,9,9",
    "comments about the names": "# Pond, north, May\n" + CLEAN.replace("p\n", "p\n# d,1,C\n"),
    "a name commented, then a row": "# " + CLEAN.replace("temp\n", "temp\n# 2023-05-05,9,9\n"),
    "spaces between thousands": GERMAN.replace("12500", "12 500"),
    "spaces and decimal commas": GERMAN.replace("0;\n", "0;NA\n").replace(";", " "),
    "exponents between tabs": CLEAN.replace(",", "\t").replace("20.5", "2.050E+01"),
    "totals and a note": CLEAN + "Total,14680,17.25\n\nCounted at noon\n",
    **{
        spelling: dated(spelling)
        for spelling in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%Y%m%d")
    },
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_a_file_as_people_save_it_reads_like_the_clean_one(load, text):
    assert_clean(load(text))


@pytest.mark.parametrize("title", ["", "Pond\n", "Pond 3\n\n"])
def test_without_a_header_no_row_is_lost(load, title):
    assert len(load("0,1\n0.5,0.6\n1,0.4\n1.5,0.2\n")) == 4
    assert_clean(load(title + CLEAN.split("\n", 1)[1]), ("column_1", "column_2", "column_3"))


def test_a_gap_among_whole_numbers_does_not_turn_commas_into_decimal_marks(load):
    table = load("day,count\n0,5\n1,\n2,7\n")
    np.testing.assert_array_equal(table[["day", "count"]], [[0, 5], [1, np.nan], [2, 7]])


@pytest.mark.parametrize(
    "text", ["0 1,5\n", "0 1,5\n1 2,5\n", "0,5 2,5 1,5\n", "n1 n2 x\n14 3 1,5\n15 3 2,5\n"]
)
def test_decimal_commas_between_spaces_need_no_option(load, text):
    assert load(text).iloc[0, -1] == 1.5


JANUARY, FEBRUARY = datetime(2024, 1, 2), datetime(2024, 2, 1)


@pytest.mark.parametrize(
    ("text", "message", "option", "first"),
    [
        ("t,x\n01/02/2024,1\n", "Line 2.*01/02/2024.*dayfirst", {"dayfirst": True}, FEBRUARY),
        ("t,x\n01/02/2024,1\n", "day or the month", {"dayfirst": False}, JANUARY),
        ("t;x\n1.234;1\n", "Line 2.*1.234.*decimal=", {"decimal": ","}, 1234),
        ("t;x\n1,234;1\n", "decimals or thousands", {"decimal": ","}, 1.234),
        ("mass\n1,5\n2,5\n", "decimal commas", {"separator": ";"}, 1.5),
        ("14 03 2024,5\n15 03 2024,6\n", "2024,6.*separator=", {"separator": ","}, "14 03 2024"),
        ("Pond\n2024 03 14 13 01 30,61\n", "spaces or at its commas", {"separator": " "}, 2024),
        ("2024 03,5\n2024 04,6\n2024 10,7\n", "separator=", {"separator": ","}, "2024 03"),
        ("2024 11,5\n", "separator=", {"separator": ","}, "2024 11"),
        ("11 2024,5\n12 2024,6\n", "separator=", {"separator": ","}, "11 2024"),
        ("2024 37,5\n2024 38,6\n", "separator=", {"separator": " "}, 2024),
        ("1 200,5\n1 350,5\n", "separator=", {"separator": ";"}, 1200.5),
        ("t,x\n12:30,1\n", "Line 2.*12:30.*clock=", {"clock": "h:mm"}, timedelta(hours=12.5)),
        ("t,x\n12:30,1\n", "hours or minutes", {"clock": "m:ss"}, timedelta(minutes=12.5)),
        ("t,x\ns,m\n7,1\n", "Line 2.*line 1.*header=", {"header": 1}, 7),
        ("0,1\n7.0,3.5\n7.5,2.5\n8.0,2.0\n", "Line 1.*only numbers.*header=1", {"header": 1}, 7),
        ("0,1\n0.0,3.5\n0.5,2.5\n1.2,2.0\n", "Line 1.*only numbers.*header=1", {"header": 1}, 0),
        (",25,37\n7,1,2\n8,3,4\n9,0,1\n", "Line 1.*only numbers.*header=1", {"header": 1}, 7),
        ("t,25,37\n7,1,2\n8,3,4\n", "Line 1.*header=", {"header": 1}, 7),
    ],
)
def test_ambiguity_is_named_and_an_option_settles_it(load, text, message, option, first):
    with pytest.raises(ValueError, match=message):
        load(text)
    assert load(text, **option).iloc[0, 0] == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no numbers"),
        ("t,x\n", "no numbers"),
        ("t,x\n0,1\n\n1,<2\n2,3\n", "Line 4, column 'x': '<2' is not a number"),
        ("t,x\n0,about 1\n1,2\n2,3\n", "Line 2.*about 1"),
        ("t;x\n0;1.5\n1;2,5\n2;3.5\n", "Line 3.*'2,5'"),
        ("t,x\n0,1,5\n1,2,5\n", "decimal commas"),
        ("t,x\n13/01/2024,1\n01/14/2024,2\n", "Line 3.*other order"),
        ("t,x\n24-01-01,1\n24-01-02,2\n", "start with the year"),
        ("t,x\n13/1/68,1\n14/1/69,2\n", "century"),
        ("t,x\n2023-02-29,1\n", "not in the calendar"),
        ("t,x\n1:00:00,1\nnoon,2\n2:00:00,3\n", "Line 3.*h:mm:ss"),
        ("x,x\n0,1\n", "two columns 'x'"),
        ("t,x\n0,1\n1,2,5\n2,3\n", "Line 3.*beyond the last name"),
        ("t x y\n0 1.0 5.0\n1  6.0\n", "Line 3 has 2 cells.*Write NA"),
        (
            "site t x\nnorth pond 0 1\nsouth 1 2\nsouth 2 3\n",
            "Line 3 has 3 cells between spaces, and line 2 has 4",
        ),
        ('t,x,note\n0,1,"\n1,2,"\n2,3,dry\n', "Line 2 has an open quote"),
        ('t,x,note\n0,1,"wet\n1,2,dry\n', "Line 2 has an open quote"),
        ("t,x\n0,1\n1,2\n\nt,y\n0,3\n", "Line 5.*'t' is not a number"),
        ("t,x\n2024-03-31 1:30 CET,1\n2024-03-31 3:30 CEST,2\n", "Line 3.*zone as an offset"),
    ],
)
def test_a_faulty_file_gets_a_message_that_names_the_cause(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_clock_times_offsets_labels_and_names_that_differ_by_case(load):
    table = load(
        "t,T,Site,When\n0:00:01.5,20,north,2024-03-31T01:30+01:00\n"
        "25:00:00,21,south,2024-03-31T03:30+02:00\n"
    )
    assert list(table.columns) == ["t", "T", "site", "when"]
    assert list(table["t"].dt.total_seconds()) == [1.5, 90000]
    assert list(table["site"]) == ["north", "south"]
    assert table["when"].diff()[1] == pd.Timedelta(hours=1)


@pytest.mark.parametrize(
    ("times", "hours"),
    [
        ("22:00:00|23:30:00|0:30:00|11:00:00|21:00:00|1:00:00", [22, 23.5, 24.5, 35, 45, 49]),
        ("1:00:00|0:00:00|23:00:00", [25, 24, 23]),  # newest first
        ("23:00:00||1:00:00", [23, np.nan, 25]),
        ("11:30 AM|12:00 PM|9:30:00 pm|12:30am", [11.5, 12, 21.5, 24.5]),
        ("20:00:00|1:00:00|22:00:00|3:00:00|2:00:00", [20, 1, 22, 3, 2]),  # in no order
        ("0:00:00|10:00:00|30:00:00", [0, 10, 30]),  # not times of day
        ("0:30:00|0:45:00|0:15:00", [0.5, 0.75, 0.25]),  # nor these
        ("8:00:00|21:00:00", [8, 21]),
        ("6:00:00|7:00:00|20:00:00|21:00:00", [6, 7, 20, 21]),
        ("22:00:00|23:03:00|23:00:00|1:00:00", [22, 23.05, 23, 25]),  # a clock that was set
        ("0:03:00|0:00:00|23:57:00|23:54:00", [24.05, 24, 23.95, 23.9]),
    ],
)
def test_times_of_day_count_on_past_midnight(load, times, hours):
    table = load("time,x\n" + "".join(f"{cell},1\n" for cell in times.split("|")))
    np.testing.assert_array_equal(table["time"] / timedelta(hours=1), hours)


@pytest.mark.parametrize(
    ("hours", "line"),
    [
        ([9, 13, 17, 33, 37, 41], 5),
        ([9, 17, 33, 41], 4),
        ([17, 33], 3),
        ([0, 12, 24, 36], 3),
        ([8, 21, 23, 25], 3),
    ],
)
def test_a_log_with_a_long_gap_needs_dates_or_an_option(load, hours, line):
    text = "time,x\n" + "".join(f"{hour % 24:02}:00:00,1\n" for hour in hours)
    with pytest.raises(ValueError, match=f"Line {line}, column 'time'.*12 hours.*dates.*overnight"):
        load(text)
    for overnight, expected in [(True, hours), (False, np.mod(hours, 24))]:
        found = load(text, overnight=overnight)["time"] / timedelta(hours=1)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("name", "days", "hour"),
    [
        ("when", ("2024-03-05", "2024-03-06"), 1),
        ("day", (5, 6), 1),
        ("date", ("2024-03-05", "2024-03-05"), 25),  # only the day on which the log began
    ],
)
def test_midnight_is_not_counted_twice_beside_a_column_of_days(load, name, days, hour):
    table = load(f"{name},time\n{days[0]},23:00:00\n{days[1]},01:00:00\n")
    assert table["time"][1] == timedelta(hours=hour)


@pytest.mark.parametrize(
    "cells",
    [
        (time(23), time(1, 30)),
        (time(23), 25.5 / 24),  # filled down in the sheet, and shown as 1:30
        (timedelta(hours=23), timedelta(hours=25.5)),
    ],
)
def test_a_workbook_passes_midnight(tmp_path, cells):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["Time", "x"], [cells[0], 1], [cells[1], 2]]:
        book.active.append(row)
    book.active["A3"].number_format = book.active["A2"].number_format
    book.save(tmp_path / "a.xlsx")
    assert list(read(tmp_path / "a.xlsx")["time"] / timedelta(hours=1)) == [23, 25.5]


LONG = "t;x\n" + "".join(f"{i};{i % 7},5\n" for i in range(2500))


def test_a_row_of_gaps_keeps_its_place_and_an_empty_row_does_not(load):
    table = load(LONG + "\nNA;NA\n;\n9;0,25\n")
    np.testing.assert_array_equal(table.tail(3), [[2499, 0.5], [np.nan, np.nan], [9, 0.25]])


def test_what_comes_after_the_sample_is_checked_too(load):
    assert load(LONG + "1.234;−1\n\nTotal;3\n").iloc[-1].tolist() == [1234, -1]
    with pytest.raises(ValueError, match=r"Line 2503, column 'x': '1\.5' is not a number"):
        load(LONG + "\n1;1.5\n")
    with pytest.raises(ValueError, match=r"Line 2502.*decimals or thousands"):
        load(LONG.replace(",", "") + "1;1.234\n")


def test_a_name_that_spans_lines_costs_no_row(load):
    table = load(',"Mass\n(g)",Alive\n0,1.5,TRUE\n1,2.5,false\n')
    assert table.to_numpy().tolist() == [[0, 1.5, "TRUE"], [1, 2.5, "false"]]


def test_days_and_times_that_repeat_are_joined_again(load):
    times = pd.date_range("2024-03-12 21:30", periods=20, freq="6h")
    for spelling in ("%d/%m/%Y %H:%M", "%Y-%m-%dT%H:%M:%S.%f", "%d %b %Y %I:%M %p"):
        assert list(load("t\n" + "\n".join(times.strftime(spelling)))["t"]) == list(times)


def test_another_encoding_is_an_option(load):
    assert list(load("t;°C\n0;1,5\n", encoding="cp1252")["°c"]) == [1.5]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_wrong_encoding_names_the_fix(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("t;°C\n0;1,5\n", encoding=encoding)
    with pytest.raises(UnicodeDecodeError, match=f"CSV UTF-8.*encoding=.*{encoding}"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("day", ["2024-03-14", "14/03/2024", "14 Mar 2024"])
@pytest.mark.parametrize(
    ("zone", "hour"),
    [(" +0100", 12), (" -05", 18), ("+01:00", 12), (" GMT+1", 12), (" UTC", 13), (" CET", 13)],
)
def test_a_time_zone_stays_with_its_time(load, day, zone, hour):
    table = load(f"time,pulse\n{day} 13:01:30{zone},61\n{day} 13:02:30{zone},62\n")
    assert table.iloc[0].to_dict() == {"time": datetime(2024, 3, 14, hour, 1, 30), "pulse": 61}


@pytest.mark.parametrize(
    "text",
    [
        "time (s)  wet mass  y\n0                   5\n1         1.5       6\n2         10.5\n",
        "time (s)  wet mass  y\n       0            5\n       1       1.5  6\n       2      10.5\n",
    ],
    ids=["left", "right"],
)
def test_a_blank_in_aligned_text_shifts_nothing(load, text):
    table = load(text)
    assert list(table.columns) == ["time (s)", "wet mass", "y"]
    np.testing.assert_array_equal(table, [[0, np.nan, 5], [1, 1.5, 6], [2, 10.5, np.nan]])


def test_a_hash_that_begins_no_comment(load):
    assert load("id,x\n#1,0.5\n#2,0.7\n")["x"].tolist() == [0.5, 0.7]
    assert load("t,x\n#N/A,1\n#DIV/0!,2\n3,4\n")["x"].tolist() == [1, 2, 4]


def test_export_details_above_a_column_of_labels(load):
    table = load("Rate,10\nsite,t,x\nnorth,0,1\n")
    assert table.to_dict("list") == {"site": ["north"], "t": [0], "x": [1]}


@pytest.fixture
def workbook(tmp_path):
    def workbook(hidden=(), **sheets):
        book = pytest.importorskip("openpyxl").Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            sheet.sheet_state = "hidden" if name in hidden else "visible"
            for row in rows:
                sheet.append(row)
        book.active = len(sheets) - 1
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return workbook


TABLE = [["t", "x"], [0, 7], [1, 8]]


def test_a_hidden_sheet_is_read_only_by_name(workbook):
    path = workbook(hidden=["Old"], Old=[["t", "x"], [0, -1], [1, -1]], New=TABLE)
    assert list(read(path)["x"]) == list(read(path, sheet=0)["x"]) == [7, 8]
    assert list(read(path, sheet="Old")["x"]) == [-1, -1]
    with pytest.raises(ValueError, match="Did you mean 'New'"):
        read(path, sheet="Neww")


@pytest.mark.parametrize("notes", [[], [["Read me"]], [["Rate", 10], ["Gain", 2], ["Run", 3]]])
def test_a_first_sheet_of_notes_names_the_other_sheets(workbook, notes):
    with pytest.raises(ValueError, match=r"'Notes'.*sheet=.*\['Pond'\]"):
        read(workbook(Notes=notes, Pond=TABLE, Empty=[]))


def test_a_formula_gives_its_stored_value_or_is_refused(workbook, tmp_path):
    path = workbook(Pond=[*TABLE, [2, "=B3+1"]])
    with pytest.raises(ValueError, match=r"B4 of sheet 'Pond'.*no stored value.*save it again"):
        read(path)
    with ZipFile(path) as old, ZipFile(tmp_path / "saved.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>9</v>", old.read(name)))
    assert list(read(tmp_path / "saved.xlsx")["x"]) == [7, 8, 9]


@pytest.mark.parametrize("name", ["a.xls", "a.ods", "a.xlsx"])
def test_a_workbook_that_cannot_be_opened_says_how_to_save_it(tmp_path, name):
    (tmp_path / name).write_bytes(b"\xd0\xcf\x11\xe0")
    with pytest.raises(ValueError, match=r"Save .* as \.xlsx or as CSV"):
        read(tmp_path / name)


def test_a_workbook_reads_like_the_text_file(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Pond")
    for row in [["Pond 3"], [], ["Date", "Count", "Temp"], [DATES[0], 1200, 20.5], []]:
        sheet.append(row)
    sheet.append([DATES[1], "980", -3.25])
    sheet.append([DATES[2], 12500, "#DIV/0!"])
    book.create_sheet().append([1.234, "2,5"])
    book.save(tmp_path / "a.XLSX")
    assert_clean(read(tmp_path / "a.XLSX", sheet="Pond"))
    assert read(tmp_path / "a.XLSX", sheet=2).to_numpy().tolist() == [[1.234, 2.5]]
    with pytest.raises(ValueError, match="sheet="):
        read(tmp_path / "a.XLSX")


@pytest.mark.parametrize("limit", ["table.MAX_BYTES", "cells.MAX_CELLS"])
def test_a_file_past_the_limit_is_refused(load, monkeypatch, limit):
    monkeypatch.setattr(f"nddekit.reader.{limit}", 5)
    with pytest.raises(ValueError, match="the limit is 5"):
        load(CLEAN)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(*[st.floats(allow_nan=False)] * 2), min_size=1, max_size=5),
    st.sampled_from([",.", ";,", ";.", "\t,", " .", "|."]),
    st.booleans(),
)
def test_what_pandas_writes_comes_back_exactly(tmp_path_factory, rows, marks, header):
    path = tmp_path_factory.mktemp("table") / "a.txt"
    frame = pd.DataFrame([*rows, (0.5, 0.25)], columns=["t", "x"])
    frame.to_csv(path, sep=marks[0], decimal=marks[1], header=header, index=False)
    np.testing.assert_array_equal(read(path), frame)


@pytest.mark.parametrize("separator", [" ", "\t", ",", ";"])
def test_the_row_names_that_r_writes(load, separator):
    text = '"day" "wet_mass"\n"1" 0 1.5\n"2" 7 NA\n"3" 14 2.25\n'.replace(" ", separator)
    table = load(text)
    assert list(table.columns) == ["column_1", "day", "wet_mass"]
    np.testing.assert_array_equal(table.iloc[:, 1:], [[0, 1.5], [7, np.nan], [14, 2.25]])


@pytest.mark.parametrize("separator", [" ", "\t", ",", ";"])
@pytest.mark.parametrize(
    "remark", ["  # redone, by Jo", " #redone", "\t# 2 of 3 tries", "# it's 4"]
)
def test_a_comment_after_a_row(load, separator, remark):
    table = load("day mass\n0 1.5@\n7 NA@\n14 2.25\n".replace(" ", separator).replace("@", remark))
    np.testing.assert_array_equal(table, [[0, 1.5], [7, np.nan], [14, 2.25]])


def test_a_hash_in_a_name_or_a_label_is_no_comment(load):
    table = load("plot,# of eggs\nbed 3 #a,5\nbed 4 # b,6\n")
    assert table.to_dict("list") == {"plot": ["bed 3 #a", "bed 4 # b"], "# of eggs": [5, 6]}
