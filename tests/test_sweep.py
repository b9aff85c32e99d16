from functools import partial

import pytest
from tiny import call, scores

import image_transformer as it
from image_transformer.settings import parse_grid
from image_transformer.training.configs import owned_keys


def test_a_grid_is_every_combination_named_by_what_varies():
    grid = parse_grid(
        ["model.width=8, 16", "model.rotary=false", "model.order=raster", "model.order=wavefront"], dict.keys
    )
    assert len(grid) == 4
    expected = {"model.width": 16, "model.rotary": False, "model.order": "raster"}
    assert grid["model.width=16,model.order=raster"] == expected
    assert parse_grid([], dict.keys) == {"base": {}}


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
