"""Imports run one way: down the README's map of the code."""

import ast
import re
from graphlib import TopologicalSorter

from tiny import ROOT

PACKAGE = ROOT / "image_transformer"


def imports_of(path):
    """Each dotted name that a file imports, wherever in the file it does so."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            yield from (".".join(filter(None, (getattr(node, "module", None), name.name))) for name in node.names)


def file_of(name):
    """Of the package's module that holds this name, as a path inside the package."""
    parts = name.split(".")[1:]
    for count in range(len(parts), -1, -1):
        for file in ("/".join(parts[:count]) + ".py", "/".join([*parts[:count], "__init__.py"])):
            if (PACKAGE / file).is_file():
                return file


FILES = {path.relative_to(PACKAGE).as_posix(): set(imports_of(path)) for path in PACKAGE.rglob("*.py")}
GRAPH = {file: {file_of(n) for n in names if n.startswith("image_transformer")} for file, names in FILES.items()}


def test_each_part_imports_only_those_below_it():
    table = (ROOT / "README.md").read_text().split("## The code")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.+?) \|", table, re.M)
    row_of = {part: row for row, cell in enumerate(cells) for part in re.findall(r"`([\w.]+)/?`", cell)}
    for file, imported in GRAPH.items():
        own = file.split("/")[0]
        for part in {other.split("/")[0] for other in imported} - {own}:
            assert row_of[part] > row_of[own] or row_of[part] == len(cells) - 1, f"{file} imports {part}"


def test_no_files_import_each_other_in_a_circle():
    assert set(TopologicalSorter(GRAPH).static_order()) == set(FILES)


def test_the_layers_and_the_trainer_know_nothing_of_images_or_experiments():
    for file, names in FILES.items():
        assert not any(name.startswith("experiments") for name in names), file
        if file.startswith(("layers/", "training/")):
            assert not {"image_transformer.config.ModelConfig", "image_transformer.config.Config"} & names, file
