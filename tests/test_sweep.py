import csv
import json
import shutil
import subprocess
from functools import partial
from statistics import fmean, stdev

import numpy as np
import pytest
from matplotlib.figure import Figure
from tiny import call, command, contents, scores, write_splits

import image_transformer as it
from image_transformer.settings import parse_grid
from image_transformer.tables import as_latex, as_markdown
from image_transformer.training.configs import owned_keys
from image_transformer.training.locks import lock
from image_transformer.workflows.sweeps import under_known_names


def test_a_grid_is_every_combination_named_by_what_varies():
    grid = parse_grid(
        ["model.width=8, 16", "model.rotary=false", "model.order=raster", "model.order=wavefront"], dict.keys
    )
    assert len(grid) == 4
    expected = {"model.width": 16, "model.rotary": False, "model.order": "raster"}
    assert grid["model.width=16,model.order=raster"] == expected
    assert parse_grid([], dict.keys) == {"base": {}}


@pytest.mark.slow
def test_a_sweep_ranks_its_runs_and_skips_finished_ones(run, tmp_path, capsys):
    sweep = ["sweep", run.folder.config_file, "--out", tmp_path, "--set", "optimizer.learning_rate=1e30,0.015"]
    capsys.readouterr()
    call(*sweep, "--seeds", 0, 1)
    table = capsys.readouterr().out
    best, worst = (line.split() for line in table.splitlines()[2:])
    folders = [tmp_path / f"optimizer.learning_rate=0.015,seed={seed}" for seed in (0, 1)]
    assert scores(folders[0]) == scores(run.folder.path) != scores(folders[1])
    each = [min(filter(None, scores(folder, "validation").values())) for folder in folders]
    assert float(best[0]) == pytest.approx(sum(each) / 2, abs=1e-4)
    assert (best[-1], worst[0]) == ("optimizer.learning_rate=0.015", "diverged")

    written = {path: path.stat().st_mtime_ns for folder in folders for path in folder.glob("*.[jp]*")}
    for picture in folders[1].glob("*.png"):  # as if it had been stopped just after its last checkpoint
        picture.unlink()
        del written[picture]
    call(*sweep, "--seeds", 0, 1)
    assert capsys.readouterr().out == table
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert (folders[1] / "samples.png").is_file()


def test_a_mistake_anywhere_in_the_grid_stops_it_before_any_training(tmp_path):
    with pytest.raises(SystemExit, match=r"model\.width must be a whole number"):
        call("sweep", "--out", tmp_path, "--set", "model.width=8,wide")
    assert not list(tmp_path.iterdir())


def test_a_kinds_setting_varies_only_under_that_kind():
    owned = partial(owned_keys, it.Config(), None)
    grid = parse_grid(["model.attention=window,blocks_1d", "model.block_length=4,8"], owned)
    assert list(grid) == [
        "model.attention=window",
        *(f"model.attention=blocks_1d,model.block_length={n}" for n in (4, 8)),
    ]
    assert parse_grid(["model.block_length=4"], owned) == {"base": {"model.block_length": 4}}  # to be refused
    assert len(parse_grid(["model.conditioning=class,[class,small_image]"], owned)) == 2


RATES = (0.015, 0.0001)


def rows_of(sweep):
    return list(csv.DictReader((sweep / "results.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def grid(run):
    return ["sweep", run.folder.config_file, "--seeds", 0, 1, "--set", "optimizer.learning_rate=0.0001,0.015", "--out"]


@pytest.fixture(scope="module")
def shared(grid, tmp_path_factory):
    """A sweep that two processes shared, and what each of them said."""
    out = tmp_path_factory.mktemp("shared")
    workers = [subprocess.Popen(command(*grid, out), stderr=subprocess.PIPE, text=True) for _ in range(2)]
    said = [worker.communicate()[1] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0], said
    return out, said


@pytest.fixture
def swept(shared, tmp_path):
    return shutil.copytree(shared[0], tmp_path / "sweep")


def best_scores(sweep, rate):
    folders = (sweep / f"optimizer.learning_rate={rate},seed={seed}" for seed in (0, 1))
    return [min(filter(None, scores(folder, "validation").values())) for folder in folders]


@pytest.mark.slow
def test_processes_share_a_sweep_and_leave_one_whole_table(shared, run):
    out, said = shared
    trained = [own.count("Compiled in") for own in said]
    assert sum(trained) == 4 > max(trained)
    rows = rows_of(out)
    assert [(float(row["optimizer.learning_rate"]), int(row["seed"]), row["status"]) for row in rows] == [
        (rate, seed, "finished") for rate in RATES for seed in (0, 1)
    ]
    assert [float(row["validation_bits_per_dim"]) for row in rows] == [x for r in RATES for x in best_scores(out, r)]
    assert not any(row["test_bits_per_dim"] for row in rows)
    assert scores(out / rows[0]["run"]) == scores(run.folder.path)


@pytest.mark.slow
def test_a_run_in_other_hands_is_left_to_them_and_keeps_the_test_set_shut(swept, grid, capsys):
    name = "optimizer.learning_rate=0.0001,seed=1"
    shutil.rmtree(swept / name / "checkpoints/12")
    with lock(swept / ".turns" / name):
        call(*grid, swept)
    assert "(1 of 2 seeds finished)" in capsys.readouterr().out
    assert rows_of(swept)[-1]["status"] == "unfinished"
    with pytest.raises(SystemExit, match="seed=1 has not finished"):
        call("evaluate", swept)


@pytest.mark.slow
def test_a_seed_that_has_not_started_is_in_the_table(swept):
    (swept / "optimizer.learning_rate=0.015,seed=2").mkdir()
    assert "(2 of 3 seeds finished)" in it.sweep_results(swept).table()


@pytest.mark.slow
def test_a_grid_that_grows_keeps_the_names_of_its_trials(swept, config):
    grid = parse_grid(["model.layers=1,2", "optimizer.learning_rate=0.015,0.1"], dict.keys)
    configs = {name: it.read_config(None, settings, config) for name, settings in grid.items()}
    assert list(under_known_names(configs, swept)) == ["optimizer.learning_rate=0.015", *list(grid)[1:]]


@pytest.mark.slow
def test_only_the_winners_seeds_meet_the_test_set(swept, capsys):
    call("evaluate", swept, "--limit", 2)
    assert not list(swept.glob("*/test_score.json"))
    capsys.readouterr()
    call("evaluate", swept, "--json")
    printed = json.loads(capsys.readouterr().out)
    each = [it.evaluate(it.load(swept / f"optimizer.learning_rate=0.015,seed={n}")).bits_per_dim for n in (0, 1)]
    assert (printed["bits_per_dim"], printed["standard_deviation"]) == (fmean(each), stdev(each))
    assert [row["test_bits_per_dim"] for row in rows_of(swept)] == [*map(str, each), "", ""]

    assert it.evaluate_winner(swept, per_image=True).bits_per_dim == fmean(each)
    call("results", swept, "--json")
    assert [json.loads(line)["test_bits_per_dim"] for line in capsys.readouterr().out.splitlines()][:2] == each
    call("results", swept, "--format", "latex")
    heading, winner = (
        [cell.strip() for cell in line.split("&")] for line in capsys.readouterr().out.splitlines()[2:5:2]
    )
    assert (heading[0], winner[0]) == (r"optimizer.learning\_rate", "0.015")
    assert (heading[2], winner[2]) == ("Test bits/dim", rf"{fmean(each):.3f} $\pm$ {stdev(each):.3f}")


@pytest.mark.slow
def test_the_figure_has_each_settings_mean_and_band(swept):
    by_step, by_rate = it.sweep_results(swept).plot(figure=Figure()).axes
    for rate, curve, band in zip(RATES, by_step.lines, by_step.collections, strict=True):
        last = [scores(swept / f"optimizer.learning_rate={rate},seed={n}", "validation")[12] for n in (0, 1)]
        assert curve.get_xydata()[-1] == pytest.approx([12, fmean(last)])
        corners = band.get_paths()[0].vertices
        assert np.ptp(corners[corners[:, 0] == 12, 1]) == pytest.approx(2 * stdev(last))
    np.testing.assert_allclose(by_rate.lines[-1].get_xydata(), [(r, fmean(best_scores(swept, r))) for r in RATES[::-1]])
    by_compute = it.sweep_results(swept).plot("compute", Figure()).axes[1]
    assert by_compute.lines[0].get_xdata()[0] == float(rows_of(swept)[0]["flops"]) > 12 * 3 * 1000


@pytest.mark.slow
def test_mistakes_about_a_sweep_are_named_and_change_nothing(swept, grid, run, tmp_path):
    (tmp_path / "results.csv").write_text("my,own\n")
    other = write_splits(tmp_path / "other", train=9, validation=2, test=2)
    before, figure = contents(tmp_path), ["--out", tmp_path / "figure.pdf"]
    for arguments, message in [
        ([*grid, tmp_path], "would be overwritten"),
        ([*grid, tmp_path / "results.csv"], "is a file"),
        ([*grid, swept, "--seeds", 2, "--set", "model.dropout=0"], "would be averaged.*dropout was 0.1, now 0.0"),
        ([*grid, swept, "--seeds", 2, "--data", other], "would be averaged.*its data differs"),
        (["evaluate", swept], "seed=2 has not finished"),
        (["results", run.folder.path], "is not the folder of a sweep"),
        (["plot", swept, "--against", "learning_rate", *figure], "Did you mean optimizer.learning_rate"),
        (["plot", swept, run.folder.path, *figure], "plotted alone"),
        (["plot", run.folder.path, "--against", "compute", *figure], "is for a sweep"),
        (["evaluate", swept, "--per-image", tmp_path / "each.csv"], "take one run"),
        (["evaluate", run.folder.path, "--per-image", swept / "results.csv"], "is a sweep's table"),
    ]:
        with pytest.raises(SystemExit, match=message):
            call(*arguments)
    assert contents(tmp_path) == before


def test_names_stay_text_in_markdown_and_latex():
    rows = [["[a_b]|<i>_c_", "50% & $x^2$\n\\input"]]
    assert r"| \[a_b\]\|\<i\>\_c\_ | 50% \& \$x^2\$ \\input |" in as_markdown("ab", rows)
    first, second = map(str.strip, as_latex("ab", rows).splitlines()[4].split(" & "))
    assert first == r"{}[a\_b]\textbar{}\ensuremath{<}i\ensuremath{>}\_c\_"
    assert second == r"50\% \& \$x\^{}2\$ \textbackslash{}input \\"
