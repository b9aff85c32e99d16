"""MIDI files to and from arrays of notes."""

import io
from itertools import accumulate
from pathlib import Path

import joblib
import mido
import numpy as np

from image_transformer.files import cache_root, write_whole
from image_transformer.messages import UserError, require

NOTE = np.dtype([("start", float), ("end", float), ("pitch", int), ("velocity", int), ("part", int)])
SUSTAIN, DRUMS = 64, 9  # the pedal's controller, and the channel whose notes are not pitches
USUAL_TEMPO = 500_000  # microseconds a beat, until a file says otherwise
LONGEST = 6 * 3600  # seconds or beats; silence takes tokens too
TICKS_PER_SECOND = 1000  # in the files that are written


def read_midi(path: Path, in_beats: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The notes of all tracks, and the pedal's moves as (time, whether it is down). Times are seconds, or beats."""
    content = path.read_bytes()
    try:  # parsing is slow, so the result is kept
        notes, pedal = joblib.Memory(cache_root() / "midi", verbose=0).cache(parse)(content, in_beats)
    except (OSError, EOFError, ValueError, LookupError, mido.KeySignatureError) as error:
        raise UserError(f"{path} is not a MIDI file, or is damaged: {str(error) or 'it ends early'}.") from error
    require(len(notes), f"{path} has no notes, unless on channel 10, which is for drums.")
    longest = max(notes["end"].max(), pedal[:, 0].max(initial=0))
    require(
        longest <= LONGEST, f"{path} lasts {longest:,.0f} {'beats' if in_beats else 's'}; the limit is {LONGEST:,}."
    )
    return notes, pedal


def parse(content: bytes, in_beats: bool) -> tuple[np.ndarray, np.ndarray]:
    """A part is one channel of one track. A key that is never released sounds until it is struck again."""
    file = mido.MidiFile(file=io.BytesIO(content), clip=True)
    if file.type == 2 or file.ticks_per_beat <= 0:
        raise ValueError("only files of type 0 or 1 that count time in beats are read")
    notes, moves, tempos = [], [], {0: USUAL_TEMPO}
    for number, track in enumerate(file.tracks):
        struck: dict[tuple[int, int], tuple[int, int]] = {}
        just_ended = set()
        for tick, message in zip(accumulate(message.time for message in track), track, strict=True):
            if message.type == "set_tempo":
                tempos[tick] = message.tempo
            elif message.is_cc(SUSTAIN):
                moves.append((tick, message.value >= 64))
            elif message.type in ("note_on", "note_off") and message.channel != DRUMS:
                key, on = (message.note, 16 * number + message.channel), message.type == "note_on" and message.velocity
                # In legato, some programs write the old note's release just after the new strike.
                if key in struck and (on or (key, tick) not in just_ended):
                    start, velocity = struck.pop(key)
                    notes.append((start, tick, key[0], velocity, key[1]))
                    if on:
                        just_ended.add((key, tick))
                if on:
                    struck[key] = tick, message.velocity
        notes += [(start, tick, pitch, velocity, part) for (pitch, part), (start, velocity) in struck.items()]

    changes, microseconds = np.array(sorted(tempos.items()), float).T
    tick_lengths = (np.ones_like(changes) if in_beats else microseconds / 1e6) / file.ticks_per_beat
    change_times = np.append(0, (np.diff(changes) * tick_lengths[:-1]).cumsum())
    played, pedal = np.array(notes, NOTE), np.array(sorted(moves, key=lambda move: move[0]), float).reshape(-1, 2)
    for ticks in (played["start"], played["end"], pedal[:, 0]):
        latest = np.searchsorted(changes, ticks, "right") - 1
        ticks[:] = change_times[latest] + (ticks - changes[latest]) * tick_lengths[latest]
    played["part"] = np.unique(played["part"], return_inverse=True)[1]
    return played, pedal


def write_midi(path: Path, notes: np.ndarray) -> None:
    """A track for each part, on a channel of its own."""
    file = mido.MidiFile(ticks_per_beat=TICKS_PER_SECOND * USUAL_TEMPO // 10**6)
    for part in range(notes["part"].max(initial=0) + 1):
        own, track, now = notes[notes["part"] == part].tolist(), file.add_track(), 0
        ends = [(round(end * TICKS_PER_SECOND), "note_off", pitch, 0) for _, end, pitch, _, _ in own]
        starts = [(round(start * TICKS_PER_SECOND), "note_on", pitch, v) for start, _, pitch, v, _ in own]
        for tick, kind, pitch, velocity in sorted(ends + starts):
            track.append(mido.Message(kind, channel=part, note=pitch, velocity=velocity, time=tick - now))
            now = tick
    file.save(file=(content := io.BytesIO()))
    write_whole(path, content.getvalue())
