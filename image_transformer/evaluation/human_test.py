"""The paper's human test, as one web page: pairs of pictures flash by, and a participant picks the real one."""

import base64
import io
import json
import math
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

from image_transformer.cascade import Cascade
from image_transformer.evaluation.held_out import examples
from image_transformer.layers.decoding import Sampling
from image_transformer.messages import require
from image_transformer.pictures import to_picture
from image_transformer.run import Run


def human_test_page(
    run: Run | Cascade,
    temperatures: Sequence[float | None],  # None for a cascade's own
    pairs: int,  # at each temperature
    seconds: float,
    title: str,
    data: str | Path | None = None,
    seed: int = 0,
) -> str:
    """Each real image is a test image, shown once. Its partner is sampled given the same class or other input."""
    require(pairs >= 1, f"There must be at least 1 pair for each temperature, not {pairs}.")
    require(0 < seconds < math.inf, f"The pictures must show for more than 0 seconds, not {seconds}.")
    require(seed >= 0, f"The seed must be 0 or more, not {seed}.")
    run.alphabet.require_pictures("The human test")
    temperatures = list(dict.fromkeys(temperatures))
    for temperature in temperatures:
        Sampling(temperature or 0).check()
    count, random = pairs * len(temperatures), np.random.default_rng(seed)
    given = examples(run, count, data)
    reals = given.pop("images")
    require(len(reals) == count, f"The test needs {count:,} real images, and has {len(reals):,}. Lower --pairs.")

    trials = []
    for temperature, which in zip(temperatures, np.split(random.permutation(count), len(temperatures)), strict=True):
        # Each temperature has noise of its own, or the generated pictures would be the ones that look familiar.
        conditions: dict = {name: array[which] for name, array in given.items()}
        fakes = run.sample(pairs, temperature, seed=int(random.integers(2**32)), **conditions)
        for real, fake, side in zip(reals[which], fakes, random.integers(2, size=pairs).tolist(), strict=True):
            pair = data_url(run.alphabet.greys(np.array((fake, real) if side else (real, fake))))
            trials.append({"pair": pair, "real": side, "temperature": "stored" if temperature is None else temperature})
    test = {"title": title, "run": run.name, "step": run.step, "seconds": seconds, "trials": trials}
    # With no "<" in it, no text of the user's can end the script element that holds this.
    page = files(__package__).joinpath("human_test.html").read_text(encoding="utf-8")
    return page.replace("TEST_AS_JSON", json.dumps(test).replace("<", r"\u003c"))


def data_url(images: np.ndarray) -> str:
    """Both in one file, so that they load together."""
    to_picture(np.hstack(list(images))).save(file := io.BytesIO(), "png")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
