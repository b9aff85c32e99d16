"""Imports run one way: down the README's map of the code."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib import import_module

import pytest
from tiny import ROOT

import image_transformer as it

PACKAGE = ROOT / "image_transformer"


def imports_of(path):
    """Each dotted name that a file imports, wherever in the file it does so."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom | ast.Import) and not getattr(
            node, "level", 0
        ):  # those stay in their folder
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
        assert not any(name.startswith(("experiments", "scripts", "benchmarks")) for name in names), file
        if file.startswith(("layers/", "training/")):
            assert not any(other.startswith(("model/", "data/")) for other in GRAPH[file]), file


def attributes_used(path, module):
    """The names that a file takes from a module that it imports whole."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    local = {node.asname or node.name for node in nodes if isinstance(node, ast.alias) and node.name == module}
    return [node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in local]


def test_the_other_experiments_use_only_public_names():
    for path in (ROOT / "experiments").rglob("*.py"):
        for name in (name for name in imports_of(path) if name.startswith("image_transformer")):
            module, _, last = name.rpartition(".")
            owner, own = (name, None) if file_of(name) != file_of(module) else (module, last)
            public = import_module(owner).__all__
            used = [own] if own else attributes_used(path, last)
            assert set(used) <= set(public), f"{path} uses {name}"


def test_nothing_runs_on_import():
    paths = [path for folder in ("experiments", "scripts", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    for path in paths:
        statements = ast.parse(path.read_bytes()).body[1:]
        assert not any(isinstance(node, ast.For | ast.Expr | ast.With) for node in statements), path


@pytest.mark.slow
def test_help_does_not_wait_for_jax():
    modules = (
        "image_transformer.commands.main",
        *(f"experiments.{n}.__main__" for n in ("music", "translation", "molecules")),
    )
    subprocess.run(
        [sys.executable, "-c", f"import sys, {', '.join(modules)}; assert 'jax' not in sys.modules"],
        check=True,
        cwd=ROOT,
    )


def test_each_public_name_can_be_imported():
    assert all(getattr(it, name).__name__ == name for name in it.__all__)
