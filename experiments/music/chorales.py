"""Chorales as four voices on a grid of 16th notes: a token for soprano, alto, tenor and bass at each step."""

from itertools import groupby
from pathlib import Path

import numpy as np

from experiments.music.midi import NOTE, read_midi
from image_transformer.messages import require

VOICES = 4
REST, VOCABULARY = 128, 129  # the other tokens are MIDI pitches
PERIOD = 4 * VOICES  # a token is told its voice and its place in the beat
TOKEN_SHIFTS = (1, 2, 3)  # with these, a token's input holds the last note of every voice
TRANSPOSITIONS = range(-5, 7)
SECONDS_PER_STEP = 0.125  # so that a step is a 16th note in the files that are written


def encode(grid: np.ndarray) -> np.ndarray:
    """The tokens of a grid of pitches, [steps, voices], with -1 for a rest."""
    return np.where(grid < 0, REST, grid).astype(np.int32).ravel()


def decode(tokens: np.ndarray) -> np.ndarray:
    """Notes, a part for each voice. The grid does not tell a repeated note from a held one."""
    notes = []
    for voice in range(VOICES):
        step = 0
        for pitch, run in groupby(tokens[voice::VOICES].tolist()):
            start, step = step, step + len(list(run))
            if pitch != REST:
                notes.append((start * SECONDS_PER_STEP, step * SECONDS_PER_STEP, pitch, 80, voice))
    return np.array(notes, NOTE)


def opening(path: Path) -> np.ndarray:
    notes, _ = read_midi(path, in_beats=True)
    parts = notes["part"].max() + 1
    require(parts == VOICES, f"A chorale needs four tracks or channels, from soprano to bass, and {path} has {parts}.")
    grid = np.full((round(4 * notes["end"].max()), VOICES), -1)
    for start, end, pitch, _, voice in np.sort(notes).tolist():
        steps = grid[round(4 * start) : round(4 * end), voice]
        free = len(steps) and steps[0] < 0
        require(free, f"At beat {start:g}, {path} has a chord in one voice or a note under a 16th.")
        steps[:] = pitch
    return encode(grid)


def transposed(tokens: np.ndarray, semitones: int) -> np.ndarray:
    """The tokens stay as they are if a note would leave MIDI's range."""
    pitches = tokens[tokens != REST] + semitones
    return tokens + semitones * (tokens != REST) if ((pitches >= 0) & (pitches < REST)).all() else tokens


def onsets(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's time in seconds, and the pitch that it sounds, or -1."""
    return (np.arange(len(tokens)) // VOICES + 0.5) * SECONDS_PER_STEP, np.where(tokens == REST, -1, tokens)
