"""Molecules and their measured values, from a CSV file."""

import csv
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.molecules.graphs import Graph, parse
from experiments.runs import digests
from image_transformer.errors import UserError, require


class Table(NamedTuple):
    smiles: list[str]
    graphs: list[Graph]
    values: np.ndarray  # empty unless a target was read
    target: str

    @property
    def digests(self) -> np.ndarray:
        return digests(graph.name.encode() for graph in self.graphs)

    def splits(self, seed: int) -> dict[str, np.ndarray]:
        """The rows of a random 80, 10 and 10% of the different molecules, whatever order the file has them in."""
        distinct, molecule = np.unique(self.digests, return_inverse=True)
        require(len(distinct) >= 10, f"Splitting takes at least 10 different molecules, not {len(distinct)}.")
        tenths = (np.random.default_rng(seed).permutation(len(distinct)) * 10 // len(distinct))[molecule]
        parts = {"train": tenths < 8, "validation": tenths == 8, "test": tenths == 9}
        return {name: np.flatnonzero(own) for name, own in parts.items()}


def read_table(source: str | Path, smiles_column: str, target: str | None = None) -> Table:
    """From a file, or a folder with one. An empty `target` stands for the only other column, and None for none."""
    files = sorted(Path(source).glob("[!.]*.[cC][sS][vV]")) if Path(source).is_dir() else [Path(source)]
    require(len(files) == 1 and files[0].is_file(), f"{source} must be a CSV file, or a folder with one.")
    path, smiles, graphs, values = files[0], [], [], []
    (_, header), *rows = rows_from_header(path, smiles_column)
    require(rows, f"{path} has no molecules below its header.")
    own = column(header, smiles_column, path)
    if target == "":
        others = [name for name in header if name and name != header[own]]
        require(len(others) == 1, f"Name the column to predict with --target. {path} has: {', '.join(header)}.")
        target = others[0]
    measured = None if target is None else column(header, target, path)
    for line, row in rows:
        try:
            require(len(row) == len(header), f"it has {len(row)} cells, and the header {len(header)}")
            smiles.append(row[own])
            graphs.append(parse(row[own]))
            values += [] if measured is None else [number(row[measured], header[measured])]
        except UserError as error:
            raise UserError(f"Line {line:,} of {path}: {error}.") from error
    return Table(smiles, graphs, np.array(values), "" if measured is None else header[measured])


def rows_from_header(path: Path, name: str) -> list[tuple[int, list[str]]]:
    """Each row that is not blank, with its line. The header is the first with this name, and shows the delimiter."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8. Save it as that.") from error
    for delimiter in ",;\t":
        rows = list(numbered_rows(text, delimiter, path))
        for place, (_, row) in enumerate(rows):
            if name.lower() in map(str.lower, row):
                return rows[place:]
    raise UserError(f"{path} has no column named {name}. Name the SMILES column with --smiles.")


def numbered_rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"Line {line:,} of {path}: {error}.") from error


def column(header: list[str], name: str, path: Path) -> int:
    places = [place for place, own in enumerate(header) if own.lower() == name.strip().lower()]
    require(len(places) == 1, f"{path} must have one column named {name!r}, but has: {', '.join(header)}.")
    return places[0]


def number(cell: str, name: str) -> float:
    try:
        value = float(cell.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.nan
    require(math.isfinite(value), f"{name} must be a number such as -1.5, not {cell!r}")
    return value
