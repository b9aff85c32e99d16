"""A run works under any name, and a damaged or a stranger's folder gets a message."""

import errno
import json
import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from tiny import call, weights

import image_transformer as it
from image_transformer.training import checkpoints
from image_transformer.training.trainer import Trainer


@pytest.fixture
def copy(run, tmp_path):
    """Stopped before its end."""
    copy = shutil.copytree(run.folder.path, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints/12")
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("name", ["project [old]", "a**b?|{c}#\\\n" + os.fsdecode(b"caf\xe9") + ".__lock"], ids=ascii)
def test_a_run_opens_under_any_name(run, tmp_path, name):
    call("train", run.folder.config_file, "--out", tmp_path / name / name)
    np.testing.assert_array_equal(weights(it.load(tmp_path / name / name)), weights(run))
    assert not list(tmp_path.rglob(".trial*"))
    np.testing.assert_array_equal(weights(it.load((tmp_path / name).rename(tmp_path / "plain") / name)), weights(run))


def test_checkpoints_that_were_left_unmerged_open(run, copy):
    (copy / "checkpoints/6/weights/manifest.ocdbt").unlink()
    shutil.rmtree(copy / "checkpoints/6/weights/d")
    np.testing.assert_array_equal(weights(it.load(copy)), weights(it.load(run.folder.path, checkpoint=6)))


def test_storage_that_loses_checkpoints_is_found_before_compiling(config, tmp_path, monkeypatch):
    def close_and_lose(writer, close=checkpoints.CheckpointWriter.close):
        close(writer)
        for path in writer.directory.glob("**/d/*"):
            path.unlink()

    monkeypatch.setattr(checkpoints.CheckpointWriter, "close", close_and_lose)
    monkeypatch.setattr(Trainer, "compile", None)
    with pytest.raises(it.UserError, match="could not be written and read back"):
        it.train(config, tmp_path)


@pytest.mark.parametrize("name", [".lock", "checkpoints", "checkpoints/7.tmp", "tensorboard", ".trial-checkpoint"])
def test_training_writes_through_no_link(copy, tmp_path, name):
    (outside := tmp_path / "outside").mkdir()
    (outside / "precious").write_text("kept")
    shutil.rmtree(copy / name, ignore_errors=True)
    (copy / name).unlink(missing_ok=True)
    (copy / name).symlink_to(outside / "precious" if name == ".lock" else outside)
    with pytest.raises(SystemExit, match="symbolic link"):
        call("train", copy / "config.toml", "--out", copy)
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"precious": "kept"}


@pytest.mark.slow
def test_linked_files_are_replaced_and_not_written_through(copy, tmp_path):
    for name in ("config.toml", "metrics.jsonl", "curve.png"):
        (copy / name).symlink_to((copy / name).rename(tmp_path / name))
        (copy / f".{os.getpid()}.{name}").symlink_to(tmp_path / name)
        os.utime(tmp_path / name, (0, 0))
    call("train", copy / "config.toml", "--out", copy)
    assert [path.stat().st_mtime for path in tmp_path.glob("*.*")] == [0, 0, 0]


@pytest.mark.parametrize("name", ["training_hashes.npy", "config.toml", "run.json"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.7])
def test_a_file_that_was_cut_short_is_named(copy, name, kept):
    whole = (copy / name).read_bytes()
    cut = whole[: int(kept * len(whole))]
    (copy / name).write_bytes(cut.rpartition(b"\n")[0] if name == "config.toml" else cut)
    with pytest.raises(SystemExit, match=f"{name} is damaged"):
        call("evaluate", copy)


def test_a_record_or_metrics_without_a_key_are_named(copy):
    record = json.loads((copy / "run.json").read_text())
    del record["data"]["image_shape"]
    (copy / "run.json").write_text(json.dumps(record))
    with pytest.raises(it.UserError, match=r"run\.json is damaged.*image_shape"):
        it.load(copy)
    (copy / "run.json").write_text(json.dumps(record | {"data": None}))
    with pytest.raises(it.UserError, match=r"run\.json is damaged.*'data' is of another type"):
        it.load(copy)
    (copy / "run.json").write_text(json.dumps(record))
    (copy / "metrics.jsonl").write_text("[]\n")
    with pytest.raises(SystemExit, match=r"metrics\.jsonl is damaged"):
        call("plot", copy, "--out", copy / "curve.png")


def test_a_mount_without_locks_is_named(copy, monkeypatch):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    with pytest.raises(SystemExit, match="copy has no file locks"):
        call("train", copy / "config.toml", "--out", copy)


def test_the_traceback_is_there_for_the_asking():
    for arguments in (["--traceback", "evaluate", "nowhere"], ["evaluate", "nowhere", "--traceback"]):
        with pytest.raises(it.UserError, match="not a run folder"):
            call(*arguments)


@pytest.mark.slow
def test_what_libraries_report_is_shortened_and_not_lost():
    script = """
import argparse, logging
from image_transformer.commands.command_line import carry_out

class Broken:
    def __del__(self):
        raise OSError("lost in a finaliser")

def command(args):
    logging.getLogger("absl").warning("skipping a merge")
    for task in range(9):
        logging.getLogger("asyncio").error(f"in task {task}", exc_info=OSError("disk full"))
    Broken()

carry_out(argparse.Namespace(command=command))
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()
    for line, words in zip(lines, ["skipping a merge", "disk full", "lost in a finaliser"], strict=True):
        assert words in line
