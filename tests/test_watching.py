"""What a run shows as it trains: rows, samples, kept checkpoints and the callback."""

import io
import struct
from itertools import pairwise

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from PIL import Image
from tensorboardX.proto.event_pb2 import Event
from tiny import call, fit, interrupt_at, outcome, scores

import image_transformer as it
from image_transformer import devices
from image_transformer.evaluation.benchmark import forward_operations
from image_transformer.settings import replace
from image_transformer.training.batches import Batches
from image_transformer.training.folder import RunFolder
from image_transformer.training.monitoring import RunningMeans, read_metrics
from image_transformer.training.weights import split
from image_transformer.workflows.experiment import set_up


@pytest.fixture
def pace(monkeypatch):
    """This makes each step take some seconds, by the run's clock."""
    return lambda seconds: monkeypatch.setattr(RunningMeans, "seconds", property(lambda means: seconds * means.step))


def summaries(folder):
    for path in sorted((folder / "tensorboard").iterdir()):
        file = io.BytesIO(path.read_bytes())
        while header := file.read(12):
            event = Event.FromString(file.read(struct.unpack("<Q", header[:8])[0] + 4)[:-4])
            yield from ((event.step, value) for value in event.summary.value)


@pytest.mark.slow
def test_a_long_run_has_rows_in_its_first_minute_and_resumes_with_the_same(config, tmp_path, pace, monkeypatch):
    config = replace(config, {"train.steps": 500_000, "train.sample_every": 0, "train.stop_early": False})
    # The last stretch is on a faster machine.
    for name, stops in {"whole": {150: 0.7}, "stopped": {7: 0.7, 93: 0.7, 150: 0.1}}.items():
        for stop, seconds in stops.items():
            pace(seconds)
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                interrupt_at(stop, patch)
                job = set_up(config, folder := RunFolder(tmp_path / name), None)[0]
                job._replace(check_epochs=False).fit(folder)  # whose rows would be all that so few images get
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")
    steps = [0, *scores(tmp_path / "whole")]
    assert max(0.7 * (later - earlier) for earlier, later in pairwise([*steps, 150])) < 30


@pytest.mark.slow
def test_a_slow_run_has_a_row_every_ten_to_thirty_seconds(config, tmp_path, pace):
    pace(7)
    job = set_up(replace(config, {"train.steps": 600}), folder := RunFolder(tmp_path), None)[0]
    job._replace(check_epochs=False, preview=None).fit(folder)
    assert list(scores(tmp_path)) == list(range(2, 601, 2))


@pytest.mark.slow
def test_rows_have_the_learning_rate_the_gradients_norm_and_the_utilisation(config, tmp_path):
    config = replace(config, {"model.dropout": 0, "train.batch_size": 4, "optimizer.schedule": "inverse_sqrt"})
    job = set_up(config, folder := RunFolder(tmp_path), None)[0]
    (graph, weights), batch = split(job.model), Batches(job.training, 4, 0)(0)
    gradients = jax.jit(jax.grad(lambda weights: nnx.merge(graph, weights).loss(batch).mean()))(weights)
    job.fit(folder)
    rows = read_metrics(tmp_path)
    assert rows[0]["gradient_norm"] == pytest.approx(float(optax.tree.norm(gradients)), rel=1e-3)
    assert [rows[n]["learning_rate"] for n in (0, 1, 7)] == pytest.approx([0.0075, 0.015, 0.0075])
    useful = 3 * forward_operations(job.model) * rows[-1]["examples_per_s"]
    assert rows[-1]["utilisation"] == pytest.approx(useful / devices.matmul_rate("float32"))
    logged = {value.tag: value.simple_value for step, value in summaries(tmp_path) if step == 12}
    assert logged | {"step": 12} == pytest.approx(rows[-1])


@pytest.mark.slow
def test_samples_are_of_their_steps_weights_and_change_nothing(run, config, tmp_path):
    watched = it.train(replace(config, {"train.sample_every": 4, "train.keep_every": 4}), tmp_path)
    assert outcome(tmp_path) == outcome(run.folder.path)
    sheets = {int(path.stem[5:]): path.read_bytes() for path in (tmp_path / "progress").iterdir()}
    assert sheets.keys() == {4, 8, 12}
    assert len(set(sheets.values())) == 3
    assert sheets[watched.step] == (tmp_path / "samples.png").read_bytes()
    assert {step: v.image.encoded_image_string for step, v in summaries(tmp_path) if v.tag == "samples"} == sheets
    call("sample", tmp_path, "--checkpoint", 4, "--out", tmp_path / "again.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "again.png"), Image.open(io.BytesIO(sheets[4])))


@pytest.mark.slow
@pytest.mark.parametrize(("cost", "expected"), [(0, [10, 20, 30, 40, 50, 60]), (0.5, [25, 50, 60])])
def test_samples_take_a_fiftieth_of_the_time(config, tmp_path, pace, cost, expected):
    pace(1)
    job = set_up(replace(config, {"train.steps": 60}), folder := RunFolder(tmp_path), None)[0]
    job._replace(preview=job.preview._replace(sample=lambda _: b"", suffix=".npy", batches=cost)).fit(folder)
    assert sorted(int(path.stem[5:]) for path in (tmp_path / "progress").iterdir()) == expected


@pytest.mark.slow
def test_samples_that_fail_do_not_stop_training(run, config, tmp_path, capsys):
    job = set_up(replace(config, {"train.sample_every": 2}), folder := RunFolder(tmp_path), None)[0]
    job._replace(preview=job.preview._replace(sample=lambda _: 1 / 0)).fit(folder)
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1
    assert outcome(tmp_path) == outcome(run.folder.path)


@pytest.mark.slow
def test_kept_checkpoints_stay_when_a_run_resumes_without_that_setting(config, tmp_path, monkeypatch):
    config = replace(config, {"train.checkpoint_minutes": 0})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(7, patch)
        fit(replace(config, {"train.keep_every": 2}), folder := RunFolder(tmp_path))
    fit(config, folder)
    assert folder.checkpoints.steps() == [2, 4, 6, 11, 12]


@pytest.mark.slow
def test_a_callback_gets_each_row_and_its_error_loses_nothing(run, config, tmp_path):
    rows = []

    def callback(row):
        rows.append(dict(row))
        row.clear()
        if len(rows) == 3:
            raise ConnectionError

    with pytest.raises(ConnectionError, match="saved at step 4"):
        it.train(config, tmp_path, callback=callback)
    it.train(config, tmp_path, callback=callback)
    assert rows == [row for row in read_metrics(tmp_path) if row["step"] != 4]
    assert outcome(tmp_path) == outcome(run.folder.path)
    with pytest.raises(it.UserError, match="callback must be a function"):
        it.train(config, tmp_path, callback="wandb")
