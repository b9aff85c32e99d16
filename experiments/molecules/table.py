"""Molecules and their measured values, from a CSV file."""

import csv
import io
import math
import re
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.molecules.graphs import Graph, parse
from image_transformer.data.splits import digests, fingerprint, hold_out
from image_transformer.files import text_of
from image_transformer.messages import UserError, counted, require

THOUSANDS = re.compile(r"\D?[1-9]\d{0,2}(,\d{3})+")


class Table(NamedTuple):
    smiles: list[str]
    graphs: list[Graph]
    values: np.ndarray  # empty unless a target was read
    target: str

    @property
    def digests(self) -> np.ndarray:
        return digests(graph.name.encode() for graph in self.graphs)

    @property
    def fingerprint(self) -> str:
        order = np.lexsort((self.values, self.digests))
        return fingerprint(self.digests[order], self.values[order])

    def splits(self, seed: int) -> dict[str, np.ndarray]:
        """The rows of a random 80, 10 and 10% of the different molecules, whatever order the file has them in."""
        distinct = np.unique(own := self.digests)
        require(len(distinct) >= 10, f"Splitting takes at least 10 different molecules, not {len(distinct)}.")
        rank = -np.random.default_rng(seed).permutation(len(distinct))
        test, either = (hold_out(own, distinct, len(distinct) // share, rank) for share in (10, 5))
        parts = {"train": ~either, "validation": either & ~test, "test": test}
        return {name: np.flatnonzero(own) for name, own in parts.items()}


def read_table(source: str | Path, smiles_column: str, target: str | None = None) -> Table:
    """Read a CSV file, or a folder with one. An empty `target` is worked out if it can be, and None reads none."""
    files = sorted(Path(source).glob("[!.]*.[cC][sS][vV]")) if Path(source).is_dir() else [Path(source)]
    require(len(files) == 1 and files[0].is_file(), f"{source} must be a CSV file, or a folder with one.")
    path, smiles, graphs, values = files[0], [], [], []
    delimiter, ((_, header), *rows) = rows_from_header(path, smiles_column)
    require(rows, f"{path} has no molecules below its header.")
    own = column(header, smiles_column, path)
    if target == "":
        others = [name for name in header if name and name != header[own]]
        others = [name for name in others if name.lower().startswith(("measured", "target"))] or others
        require(len(others) == 1, f"Name the column to predict with --target. {path} has: {', '.join(header)}.")
        target = others[0]
    measured = None if target is None else column(header, target, path)
    cells = [row[measured] for _, row in rows if measured is not None and len(row) == len(header)]
    comma = has_decimal_commas(cells, delimiter)
    for line, row in rows:
        try:
            require(len(row) == len(header), f"it has {counted(len(row), 'cell')}, and the header {len(header)}")
            smiles.append(row[own])
            graphs.append(parse(row[own]))
            values += [] if measured is None else [number(row[measured], header[measured], comma)]
        except UserError as error:
            raise UserError(f"Line {line:,} of {path}: {error}.") from error
    return Table(smiles, graphs, np.array(values), "" if measured is None else header[measured])


def rows_from_header(path: Path, name: str) -> tuple[str, list[tuple[int, list[str]]]]:
    """The delimiter, and each row that is not blank, with its line. The header is the first with this name."""
    text = text_of(path.read_bytes(), path)
    for delimiter in ",;\t":
        cells = (cell.strip(' "') for line in text.lower().splitlines() for cell in line.split(delimiter))
        if name.lower() in cells:
            rows = numbered_rows(text, delimiter, path)
            if found := list(dropwhile(lambda row: name.lower() not in map(str.lower, row[1]), rows)):
                return delimiter, found
    raise UserError(f"{path} has no column named {name}. Name the SMILES column with --smiles.")


def numbered_rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Strictly, or a quote that is never closed would swallow the rows after it."""
    reader, line = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"Line {line:,} of {path}: a quote is out of place ({error}).") from error


def column(header: list[str], name: str, path: Path) -> int:
    places = [place for place, own in enumerate(header) if own.lower() == name.strip().lower()]
    require(len(places) == 1, f"{path} must have one column named {name!r}, but has: {', '.join(header)}.")
    return places[0]


def has_decimal_commas(cells: list[str], delimiter: str) -> bool:
    """Whether a column's commas can only be decimal ones: it has no points, and some comma marks no thousands.

    Semicolons are what spreadsheets write where the comma is decimal, so there a comma in every cell settles it too.
    """
    with_comma = [cell for cell in cells if "," in cell]
    plain = not all(map(THOUSANDS.fullmatch, with_comma)) or (delimiter == ";" and with_comma == cells)
    return plain and not any("." in cell for cell in cells)


def number(cell: str, name: str, decimal_comma: bool) -> float:
    require(
        decimal_comma or "," not in cell,
        f"in {name}, the comma of {cell!r} is unclear. Give the whole column one decimal mark and no thousands marks"
        + ", or save it with decimal points" * bool(THOUSANDS.fullmatch(cell)),
    )
    try:
        value = float(cell.replace("\N{MINUS SIGN}", "-").replace(",", "."))
    except ValueError:
        value = math.nan
    require(math.isfinite(value) and "_" not in cell, f"{name} must be a number such as -1.5, not {cell!r}")
    return value
