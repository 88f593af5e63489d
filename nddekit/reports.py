"""Tables of words, for a terminal and for Jupyter."""

from collections.abc import Sequence
from html import escape

PLAIN = "tex2jax_ignore mathjax_ignore"  # the classes of HTML that is not to be typeset
Rows = Sequence[Sequence[str]]  # the first is the header


def as_text(rows: Rows) -> str:
    """Columns that line up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_html(rows: Rows, before: str = "", after: Sequence[str] = (), bold: Rows = ()) -> str:
    """A table between a sentence and a list. The words stay text, also to MathJax."""
    lines = []
    for row in rows:
        tag = "th" if row is rows[0] or row in bold else "td"
        lines.append("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>")
    items = "".join(f"<li>{escape(item)}</li>" for item in after)
    return (
        f'<div class="{PLAIN}"><p>{escape(before)}</p>'
        f'<table style="margin-left:0">{"".join(lines)}</table><ul>{items}</ul></div>'
    )
