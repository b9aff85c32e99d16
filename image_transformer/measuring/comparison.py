"""Several runs on the same images."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
from tabulate import tabulate

from image_transformer.config_file import settings_of
from image_transformer.errors import require
from image_transformer.measuring.choosing import held_out
from image_transformer.measuring.evaluation import bits_of_each, given_to, standard_error
from image_transformer.trained.run import Run


@dataclass(frozen=True)
class Comparison:
    """It prints as a table, the best run first."""

    runs: dict[str, Run]
    each: dict[str, np.ndarray]  # every image's bits/dim, by run
    given: dict[str, str | None]  # what each run was told of an image
    hashes: np.ndarray  # of the images
    counted: str  # such as "40 patches"

    def table(self, style: str = "simple") -> str:
        settings = {name: settings_of(run.config) for name, run in self.runs.items()}
        ranked = sorted(self.each, key=lambda name: self.each[name].mean())
        differing = [key for key in settings[ranked[0]] if len({values[key] for values in settings.values()}) > 1]
        rows = []
        for name in ranked:
            run, each = self.runs[name], self.each[name]
            notes = [f"given the {told}" for told in [self.given[name]] if told] + ["augmented"] * run.augmented
            title = f"{name} ({', '.join(notes)})" if notes else name
            # Images differ far more than runs do, so the paired difference has a much smaller error than either score.
            gap = "" if name == ranked[0] else "+" + self.with_error(each - self.each[ranked[0]])
            rows.append(
                [title, self.with_error(each), gap, f"{run.step:,}", *(str(settings[name][key]) for key in differing)]
            )
        headings = ["Run", f"Bits/dim on {self.counted}", "Paired difference", "Step", *differing]
        return tabulate(rows, headings, style, disable_numparse=True)

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return str(self.table("html"))

    def with_error(self, each: np.ndarray) -> str:
        error = standard_error(each, self.hashes)
        return f"{each.mean():.4f}" + ("" if error is None else f" ± {error:.4f}")


def compare(
    runs: Mapping[str, Run], data: str | Path | None = None, split: str | None = "validation", limit: int | None = None
) -> Comparison:
    """Score named runs on the same images: by default the validation split, since comparing is choosing."""
    require(runs, "There are no runs to compare.")
    require(limit is None or limit >= 1, f"The limit must be at least 1, not {limit}.")
    picked = {name: held_out(run, data, split).images for name, run in runs.items()}
    shared = reduce(np.intersect1d, [own.identities for own in picked.values()])  # each leaves out what it has seen
    picked = {name: own.subset(np.isin(own.identities, shared)).subset(slice(limit)) for name, own in picked.items()}
    (first, images), *others = picked.items()
    for name, other in others:
        require(
            len(shared)
            and np.array_equal(images.identities, other.identities)
            and np.array_equal(images[:1]["images"], other[:1]["images"]),
            f"{first} and {name} would be scored on different images. Name `data` for runs of one shape and data.fit.",
        )
    each = {name: bits_of_each(run, picked[name]) for name, run in runs.items()}
    given = {name: given_to(run, picked[name]) for name, run in runs.items()}
    return Comparison(dict(runs), each, given, images.hashes, images.counted())
