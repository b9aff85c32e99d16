"""Piano performances as 388 events (Oore et al. 2018): note on, note off, time shift and velocity."""

from pathlib import Path

import numpy as np

from experiments.music.midi import NOTE, read_midi

ON, OFF, SHIFT, VELOCITY, VOCABULARY = 0, 128, 256, 356, 388  # each kind's first token
KEYS = 128
STEPS_PER_SECOND = 100  # which is also the longest shift
PERIOD, TOKEN_SHIFTS = 1, (1, 2)
TRANSPOSITIONS, STRETCHES = range(-3, 4), (1.0, 0.95, 0.975, 1.025, 1.05)


def read(path: Path) -> np.ndarray:
    return sustained(*read_midi(path))


def sustained(notes: np.ndarray, pedal: np.ndarray) -> np.ndarray:
    """A key that is let go while the pedal is down sounds until the pedal rises, or else to the end of the piece."""
    times, down = pedal.T
    held = np.append(0, down)[np.searchsorted(times, notes["end"], "right")] > 0
    rises = np.append(times[down == 0], notes["end"].max())
    next_rise = rises[np.searchsorted(rises[:-1], notes["end"], "right")]
    longer = notes.copy()
    longer["end"] = np.where(held, next_rise, notes["end"])
    return longer


def encode(notes: np.ndarray, stretch: float = 1.0) -> np.ndarray:
    """Every note is kept, for at least one step. It ends at the next strike of its key, at the latest."""
    notes = np.sort(notes, order=["pitch", "start"])
    starts, ends = (
        np.rint((notes[edge] - notes["start"].min()) * stretch * STEPS_PER_SECOND).astype(int)
        for edge in ("start", "end")
    )
    for pitch in np.unique(notes["pitch"]):
        own = notes["pitch"] == pitch
        count = np.arange(own.sum())
        starts[own] = np.maximum.accumulate(starts[own] - count) + count  # strikes of one key are a step apart
        ends[own] = np.clip(ends[own], starts[own] + 1, np.append(starts[own][1:], np.iinfo(int).max))

    pitches, levels = notes["pitch"].tolist(), (notes["velocity"] // 4).tolist()
    events = [(end, False, pitch, 0) for end, pitch in zip(ends.tolist(), pitches, strict=True)]
    events += [
        (start, True, pitch, level) for start, pitch, level in zip(starts.tolist(), pitches, levels, strict=True)
    ]
    tokens, now, current = [], 0, None
    for time, on, pitch, level in sorted(events):
        seconds, steps = divmod(time - now, STEPS_PER_SECOND)
        tokens += [SHIFT + STEPS_PER_SECOND - 1] * seconds + [SHIFT + steps - 1] * (steps > 0)
        if on and level != current:
            tokens.append(VELOCITY + (current := level))
        tokens.append((ON if on else OFF) + pitch)
        now = time
    return np.array(tokens, np.int32)


def decode(tokens: np.ndarray) -> np.ndarray:
    """Any tokens at all. A second strike ends the first, and what still sounds at the end stops there."""
    notes, sounding, now, velocity = [], dict[int, tuple[int, int]](), 0, 66

    def stop(pitch: int, at: int) -> None:
        start, struck_with = sounding.pop(pitch)
        if at > start:
            notes.append((start / STEPS_PER_SECOND, at / STEPS_PER_SECOND, pitch, struck_with, 0))

    for token in tokens.tolist():
        if token >= VELOCITY:
            velocity = 4 * (token - VELOCITY) + 2
        elif token >= SHIFT:
            now += token - SHIFT + 1
        else:
            if token % OFF in sounding:
                stop(token % OFF, now)
            if token < OFF:
                sounding[token] = now, velocity
    for pitch in list(sounding):
        stop(pitch, now + 1)
    return np.sort(np.array(notes, NOTE))


def opening(path: Path) -> np.ndarray:
    return encode(read(path))


def transposed(tokens: np.ndarray, semitones: int) -> np.ndarray:
    """The tokens stay as they are if a note would leave MIDI's range."""
    pitches = tokens[tokens < SHIFT] % OFF + semitones
    return tokens + semitones * (tokens < SHIFT) if ((pitches >= 0) & (pitches < OFF)).all() else tokens


def onsets(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's time in seconds, and the pitch that it strikes, or -1."""
    shifts = np.where((tokens >= SHIFT) & (tokens < VELOCITY), tokens - SHIFT + 1, 0)
    return shifts.cumsum() / STEPS_PER_SECOND, np.where(tokens < OFF, tokens, -1)
