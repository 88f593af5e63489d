"""Cut lines of text into cells."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Sequence
from statistics import median

import pandas as pd

from .cells import MISSING, SAMPLE, is_number, is_value, is_word, require_size

_NO_ERROR = r"(?!N/A|NV\b|[A-Z/0]+[!?])"  # since #DIV/0! begins no comment
_HASH = re.compile(rf"\s*#{_NO_ERROR}[# ]*")
_REMARK = re.compile(rf"(?:#+ | #{_NO_ERROR}\D).*")
_MONTH = r"\b(?:0?[1-9]|1[0-2])"
_YEAR = r"\b(?:19|20)\d\d"
_SPACED_DATE = re.compile(rf"\d \d+ \d| 0\d,|{_YEAR} {_MONTH},|{_MONTH} {_YEAR},")
_WORD = re.compile(r'"[^"]*"|\S+')


class Text:
    """A file's `lines`, counted from 1, and which of them are `filled` or `comments`."""

    def __init__(self, lines: list[str], separator: str | None) -> None:
        self.lines = ["", *lines]
        hashed = [n for n, line in enumerate(self.lines) if "#" in line and _HASH.match(line)]
        labels = sum(bool(re.match(r"#\d", self.lines[n])) for n in hashed)  # rows named #1, #2
        labelled = 2 * labels >= len(lines) and not any(line[:1].isdigit() for line in lines)
        self.comments = set() if labelled else set(hashed)
        for n in self.comments:
            self.lines[n] = _HASH.sub("", self.lines[n], count=1).replace('"', "")
        for n in [n for n, line in enumerate(self.lines) if "#" in line and n not in self.comments]:
            self.lines[n] = _without_remark(self.lines[n])
        self.separator = separator or self._find_separator()
        self.spaced = self.separator == " "
        if not self.spaced and any(line.count('"') % 2 for line in self.lines if '"' in line):
            self._join_quoted_lines()
        blank = self.separator + ' \t\xa0"'
        self.filled = [n for n, line in enumerate(self.lines) if line.strip(blank)]
        self._make_room_for_row_names()

    def row(self, n: int) -> dict[int, str]:
        """The cells of one line that are not empty, by column."""
        return {k: cell for k, cell in enumerate(_cut(self.lines[n], self.separator)) if cell}

    def width(self, n: int) -> int:
        """How many cells a line has, empty or not."""
        return len(_cut(self.lines[n], self.separator))

    def cells(self, body: list[int], numeric: Collection[int], mark: str) -> pd.DataFrame:
        """Many lines at once. Of the `numeric` columns, pandas converts those that are plain."""
        lines = [self.lines[n] for n in body]
        width = 1 + max(line.count(self.separator) for line in lines)
        require_size(len(lines), width)
        return pd.read_csv(
            io.BytesIO("\n".join(lines).encode()),
            sep=self.separator,
            names=range(width),
            dtype={k: object for k in range(width) if k not in numeric},
            decimal=mark or "\a",  # with a mark that no number has, it converts whole numbers only
            na_values=MISSING,
            keep_default_na=False,
            skipinitialspace=True,
            low_memory=False,
        ).set_axis(pd.array(body, int))

    def _find_separator(self) -> str:
        """The one that leaves the least of a typical line outside numbers and dates."""
        tail = [n for n in range(len(self.lines))[-SAMPLE:] if n not in self.comments]
        lines = [self.lines[n][:1000] for n in tail if re.search(r"\d", self.lines[n])] or [""]
        left = {mark: median(_unexplained(line, mark) for line in lines) for mark in ",;\t| "}
        best = min(",;\t|", key=left.__getitem__)
        if median(best in line for line in lines) == 0:
            several = median(len(line.split()) for line in lines) > 2  # more than a day and a time
            return " " if left[" "] < left[best] or (several and left[" "] == 0) else best
        # Spaces also occur inside dates and labels, so they must explain everything to beat a mark.
        names = [line for line in self.lines[:SAMPLE] if line and not re.search(r"\d", line)]
        if not left[" "] == 0 < left[best] or best in "".join(names[-1:]):
            return best
        named = any(sum(map(is_word, line.split())) > 1 for line in self.lines[:SAMPLE])
        if not named and _may_be_one_cell(lines):
            raise ValueError(
                f"The row {lines[-1][:60]!r} may be cut at its spaces or at its commas. Pass "
                'separator=" " if it has decimal commas, or else separator=",".'
            )
        return " "

    def _make_room_for_row_names(self) -> None:
        """R's write.table quotes each row's name, and has no cell for them among the columns'."""
        header, *rows = [n for n in self.filled[:SAMPLE] if n not in self.comments] or [0]
        if not (rows and all(self.lines[n].startswith('"') for n in (header, *rows))):
            return
        width = self.width(header)
        numbered = all(re.match(r'"\d+"', self.lines[n]) for n in rows)  # so one name is no title
        if (numbered or width > 1) and all(self.width(n) == width + 1 for n in rows):
            self.lines[header] = f'""{self.separator}{self.lines[header]}'

    def _join_quoted_lines(self) -> None:
        """Put a row whose quoted cell spans several lines on the first of them."""
        first = 0
        reader = csv.reader(self.lines.copy(), delimiter=self.separator, skipinitialspace=True)
        try:
            for row in reader:
                more = self.lines[first + 1 : reader.line_num]
                inside = [line.split('"')[0].split(self.separator) for line in more]
                unclosed = more and '"' not in more[-1]
                if unclosed or any(len(c) >= len(row) and any(map(is_number, c)) for c in inside):
                    raise csv.Error("it runs on into the rows below")
                self.lines[first] = "\n".join([self.lines[first], *more])
                self.lines[first + 1 : reader.line_num] = [""] * len(more)
                first = reader.line_num
        except csv.Error as error:
            raise ValueError(f"Line {first} has an open quote: {error}. Remove it.") from None

    def line_up(self, header: int, body: list[int]) -> None:
        """Put tabs for the spaces between cells. A gap leaves no trace there but its position."""
        rows = {n: _cut(self.lines[n], " ") for n in body}
        full = max(rows, key=lambda n: len(rows[n]))
        if header:
            line = self.lines[header].strip()
            spellings = [re.split(r"\s\s+|\t", line), re.split(r"\s+(?![\s(\[])", line)]
            fitting = (names for names in spellings if len(names) == len(rows[full]))
            rows[header] = _cut(line, " ")
            if len(rows[header]) > len(rows[full]):  # as in "wet mass  time (s)"
                rows[header] = next(fitting, rows[header])
        uneven = [n for n, row in rows.items() if len(row) != len(rows[full])]
        rows |= {n: self._placed(n, full) for n in uneven}
        for n, row in rows.items():
            self.lines[n] = "\t".join(row)
        self.separator = "\t"

    def _placed(self, n: int, full: int) -> list[str]:
        """A short row, with each cell under the cell of a full row that shares an edge with it."""
        edges = [word.span() for word in _WORD.finditer(self.lines[full])]
        row = [""] * len(edges)
        for word in _WORD.finditer(self.lines[n]):
            under = [k for k, (a, b) in enumerate(edges) if a == word.start() or b == word.end()]
            if len(under) != 1 or row[under[0]] or "  " not in self.lines[full]:
                raise ValueError(
                    f"Line {n} has {self.width(n)} cells between spaces, and line {full} has "
                    f"{len(edges)}. Write NA in each gap, and put quotes around text with spaces."
                )
            row[under[0]] = word[0]
        return row


def joined(rows: Iterable[Sequence[str]]) -> Text:
    """Cells that are apart already, as text."""
    quoted = (['"' + cell.replace('"', '""') + '"' for cell in row] for row in rows)
    return Text(list(map(";".join, quoted)), ";")


def _may_be_one_cell(lines: Sequence[str]) -> bool:
    """Whether the spaces before a comma may lie within a cell, as in 2024 11,5 or 1 200,5."""
    starts = [match[1] for line in lines if (match := re.match(r"(\d+) \d+,\d+$", line.strip()))]
    repeats = len(set(starts)) < len(starts) == len(lines)  # as a column of times would not
    return repeats or bool(median(bool(_SPACED_DATE.search(line)) for line in lines))


def _without_remark(line: str) -> str:
    """A row without the comment that follows its last value. Elsewhere # may be part of a label."""
    remark = _REMARK.search(line)
    if not remark:
        return line
    row = line[: remark.start()].rstrip()
    last = re.split(r"[,;|\s]", row)[-1].strip('"')
    later_cells = re.split(r"[,;|\t]", remark[0])[1:]
    follows_a_value = (is_value(last) or last in MISSING) and row.count('"') % 2 == 0
    has_data = bool(re.search(r"\d", row)) and not any(is_value(c.strip()) for c in later_cells)
    return line[: remark.start()] if follows_a_value and has_data else line


def _cut(line: str, separator: str) -> list[str]:
    if separator == " ":
        return [word.strip('"') for word in _WORD.findall(line)] if '"' in line else line.split()
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    return [c.strip() for c in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _unexplained(line: str, mark: str) -> int:
    """How many characters lie in cells that hold no value, when a line is cut at a mark."""
    # "5 100" is one number only where a semicolon, tab or bar shows that spaces do not separate.
    spaces_group = mark != "," and mark in line
    return sum(
        len(cell)
        for cell in _cut(line, mark)
        if is_word(cell) or (" " in cell and not spaces_group and is_number(cell))
    )
