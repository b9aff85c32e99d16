import json
import shutil

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import mido
import numpy as np
import pytest
from tiny import ROOT, set_flags, with_random_weights

import image_transformer as it
from experiments.music import chorales, performances
from experiments.music.__main__ import main
from experiments.music.config import ModelConfig
from experiments.music.corpus import Crops, Windows, read_corpus
from experiments.music.midi import write_midi
from experiments.music.model import HeldKeys, MusicDecoder, MusicModel
from experiments.music.run import MusicRun
from image_transformer.layers.decoding import decode
from image_transformer.training.monitoring import read_metrics

SIZES = {
    "layers": 1,
    "width": 16,
    "head_size": 8,
    "feed_forward": 16,
    "lstm_width": 8,
    "window": 12,
    "relative_distance": 5,
}
TINY = {f"model.{name}": size for name, size in SIZES.items()} | {"data.length": 32, "optimizer.warmup_steps": 2}


def music(*arguments):
    main([str(argument) for argument in arguments])


def save(path, *tracks):
    """Each track is (tick, kind, fields). At the default tempo a tick is a hundredth of a second."""
    file = mido.MidiFile(ticks_per_beat=50)
    for events in tracks:
        track, now = file.add_track(), 0
        for tick, kind, fields in sorted(events, key=lambda event: event[0]):
            track.append((mido.MetaMessage if kind == "set_tempo" else mido.Message)(kind, time=tick - now, **fields))
            now = tick
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save(path)
    return path


def note(start, end, pitch, velocity=90, off="note_off", **fields):
    return [
        (start, "note_on", {"note": pitch, "velocity": velocity, **fields}),
        (end, off, {"note": pitch, "velocity": 0, **fields}),
    ]


def pedal(down, up=None):
    return [
        (tick, "control_change", {"control": 64, "value": v}) for tick, v in ((down, 100), (up, 20)) if tick is not None
    ]


FILES = {
    "no pedal": ([note(0, 30, 60) + note(10, 260, 64)], [(0, 30, 60), (10, 260, 64)]),
    "zero velocity": ([note(0, 30, 60, off="note_on") + note(30, 40, 60, off="note_on")], [(0, 30, 60), (30, 40, 60)]),
    "tracks": ([note(0, 30, 60), note(5, 20, 48, channel=1), note(0, 9, 36, channel=9)], [(0, 30, 60), (5, 20, 48)]),
    "unison": ([note(0, 30, 60), note(0, 30, 60, channel=1)], [(0, 1, 60), (1, 30, 60)]),
    "no length": ([note(0, 0, 60) + note(5, 9, 62)], [(0, 1, 60), (5, 9, 62)]),
    "never released": ([note(0, 0, 60)[:1] + note(5, 9, 62)], [(0, 9, 60), (5, 9, 62)]),
    "a missing release": (
        [note(0, 0, 60)[:1] + note(10, 20, 60) + note(50, 60, 60)],
        [(0, 10, 60), (10, 20, 60), (50, 60, 60)],
    ),
    "release after the next strike": ([note(10, 20, 60) + note(0, 10, 60)], [(0, 10, 60), (10, 20, 60)]),
    "tempo": ([[(20, "set_tempo", {"tempo": 10**6})], note(0, 30, 60) + note(30, 40, 62)], [(0, 40, 60), (40, 60, 62)]),
    "pedal": (
        [note(0, 4, 55) + note(0, 10, 60) + note(20, 25, 60) + note(30, 70, 64) + pedal(5, 50)],
        [(0, 4, 55), (0, 20, 60), (20, 50, 60), (30, 70, 64)],
    ),
    "pedal in its own track": ([note(0, 10, 60), pedal(5, 50)], [(0, 50, 60)]),
    "pedal never lifted": ([note(0, 10, 60) + note(20, 30, 62) + pedal(5)], [(0, 30, 60), (20, 30, 62)]),
}


@pytest.mark.parametrize(("tracks", "expected"), FILES.values(), ids=FILES)
def test_every_note_survives_the_encoding(tmp_path, tracks, expected):
    notes = performances.decode(performances.opening(save(tmp_path / "a.mid", *tracks)))
    assert sorted((round(100 * start), round(100 * end), pitch) for start, end, pitch, *_ in notes) == expected
    assert set(notes["velocity"]) == {90}


def test_the_388_events_and_their_augmentation(tmp_path):
    notes = performances.read(save(tmp_path / "a.mid", note(0, 130, 60, 127) + note(130, 140, 0, 1)))
    assert performances.encode(notes).tolist() == [387, 60, 355, 285, 188, 356, 0, 265, 128]
    higher = performances.decode(performances.transposed(performances.encode(notes, stretch=1.1), 2))
    assert higher[["end", "pitch"]].tolist() == [(1.43, 62), (1.54, 2)]
    np.testing.assert_array_equal(performances.transposed(performances.encode(notes), -1), performances.encode(notes))


@pytest.mark.parametrize("encoding", [performances, chorales])
@pytest.mark.parametrize("count", [0, 1, 7, 3000])
def test_any_tokens_decode_to_a_valid_file(encoding, count, tmp_path):
    notes = encoding.decode(np.random.default_rng(count).integers(encoding.VOCABULARY, size=count))
    write_midi(tmp_path / "a.mid", notes)
    sounding, strikes = set(), 0
    for number, track in enumerate(mido.MidiFile(tmp_path / "a.mid").tracks):
        for message in (message for message in track if message.type.startswith("note")):
            on = message.type == "note_on" and message.velocity > 0
            assert ((number, message.note) in sounding) != on
            sounding, strikes = sounding ^ {(number, message.note)}, strikes + on
    assert not sounding
    assert strikes == len(notes) >= count // 8


def test_a_chorale_survives_a_midi_file(tmp_path):
    tokens = chorales.encode(np.random.default_rng(0).choice([-1, 60, 62], (20, 4)))
    write_midi(tmp_path / "a.mid", chorales.decode(tokens))
    np.testing.assert_array_equal(chorales.opening(tmp_path / "a.mid"), tokens)


@pytest.mark.parametrize("pitch", ["Infinity", "NaN", "60.5", '"60"', "null", "1" + "0" * 30])
def test_a_chorale_holds_only_pitches(tmp_path, pitch):
    (tmp_path / "a.json").write_text(f'{{"train": [[[60, 60, 60, {pitch}]]], "valid": [[[1, 2, 3, 4.0]]]}}')
    with pytest.raises(it.UserError, match="four MIDI pitches"):
        read_corpus(str(tmp_path))


def test_folders_that_mean_splits_are_splits(tmp_path):
    for pitch, name in enumerate(["training_set/a", "training_set/b", "test_set/a"], 60):
        save(tmp_path / f"{name}.mid", note(0, 9, pitch))
    assert [piece[1] for piece in read_corpus(str(tmp_path)).splits["test"]] == [62]
    save(tmp_path / "test_hard/a.mid", note(0, 9, 70))
    assert sum(map(len, read_corpus(str(tmp_path)).splits.values())) == 3
    assert "test" not in read_corpus(str(tmp_path), legacy=True).splits


def test_bad_files_are_named_and_copies_of_held_out_pieces_are_not_trained_on(tmp_path):
    for name, pitch in [("train/a", 60), ("train/b", 61), ("train/c", 62), ("valid/a", 60)]:
        save(tmp_path / f"{name}.MID", note(0, 9, pitch))
    corpus = read_corpus(str(tmp_path), stretch=True)
    assert [piece[1] for piece in corpus.splits["train"]] == [61, 62]
    assert {piece[1] for piece in corpus.stretched} == {61, 62}
    assert {name: len(pieces) for name, pieces in read_corpus(str(tmp_path / "train")).splits.items()} == {
        "train": 2,
        "validation": 1,
    }
    assert len(read_corpus(str(tmp_path / "train"), carve=False).splits["all"]) == 3
    save(tmp_path / "nested/set/test/a.mid", note(0, 9, 60))
    with pytest.raises(it.UserError, match="would be trained on"):
        read_corpus(str(tmp_path / "nested"))
    shutil.rmtree(tmp_path / "nested")
    with pytest.raises(it.UserError, match="the limit is"):
        performances.read(save(tmp_path / "silent.mid", note(0, 10**8, 60)))
    save(tmp_path / "silent.mid", pedal(0, 5))
    with pytest.raises(it.UserError, match=r"silent\.mid has no notes"):
        read_corpus(str(tmp_path))
    (tmp_path / "silent.mid").write_text("not music")
    with pytest.raises(it.UserError, match=r"silent\.mid is not a MIDI file"):
        read_corpus(str(tmp_path))


def test_windows_score_each_token_once_and_crops_keep_their_voices():
    pieces = [np.arange(length) for length in (1, 16, 17, 32, 33, 100)]
    windows = Windows(pieces, 32)
    np.testing.assert_array_equal(windows.tokens[windows.counted], np.concatenate(pieces))
    assert windows[np.arange(len(windows))]["weights"].sum(1).mean() == pytest.approx(1)
    crops = Crops([np.tile([70, 60, 50, chorales.REST], 50)], chorales, 32, transpose=True)[np.arange(200)]["tokens"]
    assert set(crops[:, 0] - 70) == set(chorales.TRANSPOSITIONS)
    assert (crops[:, ::4] - crops[:, 2::4] == 20).all()
    assert (crops[:, 3::4] == chorales.REST).all()


@pytest.mark.parametrize(("kind", "window"), [("relative", [3, 12]), ("relative", 99), ("absolute", 12), ("lstm", 1)])
def test_cached_decoding_equals_the_full_pass_which_so_sees_no_later_token(kind, window):
    settings = {"layers": 2, "key_value_heads": 1, "lstm_layers": 2, "held_keys": window != 99}
    model = random_model(performances, kind=kind, window=window, **settings)
    tokens = jnp.asarray(np.random.default_rng(0).choice([60, 61, 62, 188, 189, 190, 256, 387], (2, 70)))

    def keep_and_record(seen, log_probs, positions, channel):
        return seen.at[:, positions].set(log_probs), tokens[:, positions]

    seen, _ = jax.jit(lambda: decode(MusicDecoder(model, 70), 2, keep_and_record, jnp.zeros((2, 70, 388))))()
    np.testing.assert_allclose(seen, jax.jit(lambda: model.log_probs(tokens)[0])(), atol=1e-4)


def random_model(encoding=chorales, **settings):
    return with_random_weights(lambda rngs: MusicModel(ModelConfig(**SIZES | settings), encoding, rngs))


def test_the_held_keys_are_those_struck_and_not_released():
    tokens, down, expected = np.random.default_rng(0).choice([0, 1, 127, 128, 129, 255, 256, 388], 60), {1}, []
    for token in tokens:
        down = down | {token} if token < 128 else down - {token - 128}
        expected.append(np.isin(range(128), [*down]))
    np.testing.assert_array_equal(HeldKeys.after(tokens[None], np.eye(128, dtype=int)[1:2])[0], expected)


@pytest.mark.parametrize("kind", ["relative", "absolute"])
def test_only_the_relative_model_is_the_same_everywhere_and_both_know_the_order(kind):
    nats = jax.jit(random_model(kind=kind, token_shift=False).nats)
    tokens = np.tile(np.random.default_rng(0).integers(129, size=32), (2, 2))
    tokens[1, [22, 26]] = tokens[1, [26, 22]]
    found = np.asarray(nats(tokens))
    assert np.allclose(found[0, 16:32], found[0, 48:], atol=1e-4) == (kind == "relative")
    assert abs(found[0, 30] - found[1, 30]) > 1e-4


@pytest.fixture(scope="module")
def chorale_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chorales")
    cycle = [[72, 67, 64, 48], [74, 67, 59, 55], [72, 69, 65, -1]]
    pieces = {"train": [cycle * 9, cycle * 2], "valid": [cycle * 12, cycle], "test": [cycle]}
    (folder / "all.json").write_text(json.dumps(pieces), encoding="utf-8-sig")
    music(
        "train", "--data", folder, "--out", folder / "run", "--steps", 300, *set_flags(TINY | {"data.augment": False})
    )
    return folder / "run"


@pytest.mark.slow
def test_it_learns_a_cycle_and_goes_on_with_it_past_twice_its_training_length(chorale_run, tmp_path, capsys):
    capsys.readouterr()
    music("evaluate", chorale_run, "--split", "valid", "--json")
    printed = json.loads(capsys.readouterr().out)
    assert printed["tokens"] == 156
    assert printed["nll"] == pytest.approx(
        min(r.get("validation_nats_per_token", 9) for r in read_metrics(chorale_run)), rel=1e-3
    )
    assert max(printed["nll"], printed["nll_beyond"]) < 0.1

    cycle = MusicRun(chorale_run).pieces()[0]
    write_midi(tmp_path / "opening.mid", chorales.decode(cycle[12:32]))
    music(
        "generate",
        chorale_run,
        "--opening",
        tmp_path / "opening.mid",
        "--temperature",
        0,
        "--out",
        tmp_path / "new.mid",
    )
    np.testing.assert_array_equal(chorales.opening(tmp_path / "new.mid"), cycle[: 20 + 64])
    assert (tmp_path / "new.png").is_file()
    with pytest.raises(SystemExit, match="would overwrite"):
        music("generate", chorale_run, "--opening", tmp_path / "new.mid", "--out", tmp_path / "new.mid")
    with pytest.raises(it.UserError, match="not the run of an image model"):
        it.load(chorale_run)


@pytest.mark.slow
def test_an_lstm_trains_on_a_folder_of_performances_and_continues_one(tmp_path):
    for number in range(3):
        save(
            tmp_path / f"midi/{number}.mid", [event for n in range(20) for event in note(9 * n, 9 * n + 5, 60 + number)]
        )
    train = ["train", "--data", tmp_path / "midi", "--out", tmp_path / "run", "--model", "lstm", *set_flags(TINY)]
    for steps in (2, 3):
        music(*train, "--steps", steps)
        assert MusicRun(tmp_path / "run").model.held_keys
    music("generate", tmp_path / "run", "--opening", tmp_path / "midi/0.mid", "--out", tmp_path / "new.mid")
    assert len(MusicRun(tmp_path / "run").pieces(data=shutil.copytree(tmp_path / "midi", tmp_path / "copy"))) == 1
    given, written = (np.sort(performances.read(tmp_path / name)) for name in ("midi/0.mid", "new.mid"))
    assert len(written) > len(given)
    np.testing.assert_allclose(written["start"][:20], given["start"], atol=1e-3)


@pytest.mark.slow
def test_the_notebook(chorale_run, monkeypatch):
    monkeypatch.chdir(ROOT / "experiments/music")
    plt.switch_backend("agg")
    names = {}
    for cell in json.loads((ROOT / "experiments/music/music.ipynb").read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
            names |= {"RELATIVE": chorale_run, "ABSOLUTE": chorale_run}
    weights, position = names["weights"], names["position"]
    assert weights[..., position:].max() == weights[..., : position - 12].max() == 0
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-5)
    plt.close("all")
