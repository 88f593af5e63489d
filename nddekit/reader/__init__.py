"""Read a table of measurements as people save it, and refuse to guess where it is ambiguous.

`text` cuts a file, or a sheet from `workbook`, into `cells`. `outline` finds the names and the data
among them, and `figures` and `times` convert each column.
"""

from .table import read

__all__ = ["read"]
