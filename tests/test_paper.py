"""The manual's small paper, from its first file to its last command, at a tiny size."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image
from tiny import ROOT, call, launch

PAGE = (ROOT / "docs/paper.md").read_text()
(PLUGIN,), (EXPERIMENT,), BLOCKS = (
    re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL) for language in ("python", "toml", "sh")
)
TINY = {"[data]": "[data]\nsize = 7", "[model]": "[model]\nlayers = 1", "validations = 5": "validations = 2"}
TINY |= {"--steps 200": "--steps 5", "--steps 1500": "--steps 10", "--seeds 0 1 2": "--seeds 0 1"}


def shrunk(text):
    return re.sub("|".join(map(re.escape, TINY)), lambda found: TINY[found[0]], text)


@pytest.mark.slow
def test_the_page_gives_a_table_a_figure_samples_and_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("cross.py").write_text(PLUGIN)
    Path("study.toml").write_text(shrunk(EXPERIMENT))
    for line in shrunk("".join(BLOCKS)).replace("\\\n", "").splitlines():
        words, _, file = line.partition(" > ")
        program, *arguments = shlex.split(words)
        shutil.copytree(*arguments[1:]) if program == "cp" else call(*arguments)
        printed = capsys.readouterr().out
        if file:
            Path(file).write_text(printed)

    rows = [line.split("&") for line in Path("table.tex").read_text().splitlines()[4:-2]]
    assert "window" not in Path("table.tex").read_text().splitlines()[2]
    assert sorted(row[1].strip() for row in rows) == ["", "2", "8"]
    assert [r"$\pm$" in row[3] for row in rows] == [True, False, False]  # only the winner has a test score
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    assert Image.open("samples.png").height > 10 * 7
    exported = json.loads(launch("evaluate", "model", "--plugin", "cross.py", "--prove", 2, "--json").stdout)
    assert exported["proof_holds"]
    assert exported["images"] == len(Path("scores.csv").read_text().splitlines()) - 1
    assert Path("final/earlier/5-steps/run.json").exists()
