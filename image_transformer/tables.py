"""Tables as CSV, Markdown and LaTeX, in which a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate


def as_csv(headings: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe. None is an empty cell."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell) else cell

    csv.writer(file := io.StringIO()).writerows([headings, *(map(inert, row) for row in rows)])
    # Excel reads other letters as UTF-8 only after a byte order mark.
    return file.getvalue().encode("ascii" if file.getvalue().isascii() else "utf-8-sig", "backslashreplace")


def as_markdown(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    def plain(cell: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(cell.split()))

    return tabulate([[*map(plain, row)] for row in rows], [*map(plain, headings)], "github", disable_numparse=True)


def as_latex(headings: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """The table needs the package booktabs."""
    cells = [[" ".join(cell.split()) for cell in row] for row in rows]
    text = tabulate(cells, headings, "latex_booktabs", disable_numparse=True)
    # At the start of a row, these would be read as arguments of the command before them.
    return re.sub(r"(?m)^ (?=[\[*(])", " {}", text).replace("|", r"\textbar{}").replace("±", r"$\pm$")
