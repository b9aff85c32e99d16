"""A run's scores on held-out images, alone or beside other runs': bits/dim, and PSNR and SSIM for upscaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image
from tabulate import tabulate

from image_transformer.cascade import Cascade, size_of
from image_transformer.constants import UPSCALING_TEMPERATURE
from image_transformer.data.dataset import Split, square_sums
from image_transformer.evaluation.held_out import HeldOut, held_out
from image_transformer.evaluation.native import Files, native_bits
from image_transformer.evaluation.proof import Proof, prove
from image_transformer.messages import counted, require, require_library, with_progress
from image_transformer.pictures import Beside, file_bits_per_dim, to_picture
from image_transformer.run import Run
from image_transformer.settings import settings_of
from image_transformer.training.batches import Arrays


@dataclass(frozen=True)
class Fidelity:
    psnr: float  # in dB, the mean over images
    ssim: float | None  # images under 3 pixels a side have none
    consistency: float  # the mean squared distance of the shrunken result from the input, with white as 1

    def __str__(self) -> str:
        ssim = "" if self.ssim is None else f", SSIM {self.ssim:.3f}"
        return f"PSNR {self.psnr:.2f} dB{ssim}, consistency {self.consistency:.2e}"


def fidelity(results: np.ndarray, truths: np.ndarray, sources: np.ndarray) -> Fidelity:
    from skimage.metrics import structural_similarity  # slow to import, and only this needs it

    factor, side = truths.shape[1] // sources.shape[1], min(truths.shape[1:3])
    # The floor is the error of rounding to whole levels; without it one perfect image would make the mean infinite.
    errors = np.square(results.astype(float) - truths).mean((1, 2, 3)).clip(1 / 12)
    window = min(7, side - 1 + side % 2)
    pairs = zip(results, truths, strict=True) if window >= 3 else ()
    ssims = [structural_similarity(a, b, win_size=window, data_range=255, channel_axis=2) for a, b in pairs]
    return Fidelity(
        psnr=float(10 * np.log10(255**2 / errors).mean()),
        ssim=float(np.mean(ssims)) if ssims else None,
        consistency=float(np.square((square_sums(results, factor) / factor**2 - sources) / 255).mean()),
    )


def bicubic(sources: np.ndarray, factor: int) -> np.ndarray:
    size = (sources.shape[2] * factor, sources.shape[1] * factor)
    return np.stack([np.atleast_3d(np.asarray(to_picture(x).resize(size, Image.Resampling.BICUBIC))) for x in sources])


def beside_bicubic(sources: np.ndarray, factor: int, truths: np.ndarray | None) -> Beside:
    before = {"input": sources.repeat(factor, 1).repeat(factor, 2), "bicubic": bicubic(sources, factor)}
    return Beside(before, {} if truths is None else {"truth": truths})


@dataclass(frozen=True)
class Upscaling:
    images: int
    temperature: float
    model: Fidelity
    bicubic: Fidelity


@dataclass(frozen=True)
class StageScore:
    size: str
    bits_per_dim: float  # counted in the values of the whole image, so that the stages' add up
    bits_per_own_value: float
    step: int

    def __str__(self) -> str:
        own = f"{self.bits_per_own_value:.4f} for each of its own values"
        return f"{self.size:>9}: {self.bits_per_dim:.4f} bits/dim, which is {own}, at step {self.step:,}"


@dataclass(frozen=True)
class Score:
    bits_per_dim: float
    standard_error: float | None  # of the mean over images; a single picture has none
    images: int
    data: str
    split: str
    step: int
    checkpoint: str  # "best" on validation, "latest", both, or "earlier"
    given: str | None = None  # what the model was told of each image, such as its "class"
    augmented: bool = False  # in training
    upscaling: Upscaling | None = None
    proof: Proof | None = None
    pictures: int | None = None  # that the images were cut from, if they are patches
    bound: bool = False  # a cascade's score is an upper bound: the sum of its stages'
    stages: tuple[StageScore, ...] = ()
    nats_per_image: float | None = None  # pictures of mixed sizes have none
    native: Files | None = None  # for whole pictures at their own sizes
    per_image: dict[str, np.ndarray] | None = field(default=None, repr=False, compare=False)  # a table, by column

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.4f}"
        given = f", given the {self.given}," if self.given else ""
        scored = counted(self.images, "whole picture" if self.native else "image")
        if self.pictures:
            scored = f"{counted(self.images, 'patch', 'patches')} of {counted(self.pictures, 'picture')}"
        text = f"{self.bits_per_dim:.4f}{error} bits/dim{given} on {scored}"
        text += f" ({self.data}, split {self.split}), "
        text += "an upper bound" if self.bound else f"at step {self.step:,}, the {self.checkpoint} checkpoint"
        text += ", trained with augmentation" * self.augmented + "".join(f"\n{stage}" for stage in self.stages)
        text += "" if self.nats_per_image is None else f"\nNats per image: {self.nats_per_image:,.2f}"
        if up := self.upscaling:
            text += f"\nUpscaling {up.images:,} of them at temperature {up.temperature:g}: {up.model}"
            text += f"\nBicubic on the same: {up.bicubic}"
        return "\n".join(map(str, filter(None, (text, self.native, self.proof))))


def evaluate(
    run: Run | Cascade,
    data: str | Path | None = None,
    split: str | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    upscale_images: int = 256,
    temperature: float = UPSCALING_TEMPERATURE,
    unconditional: bool = False,
    prove_images: int | None = None,
    native: bool = False,
    maps: str | Path | None = None,
    per_image: bool = False,
) -> Score:
    """Measure exact bits/dim on a split, or on its first `limit` images.

    The default is the test split of the run's own data. Other data is brought to the run's image shape; if it
    has no splits, all of it is scored. Images that the run was trained on are left out, except from "train" and "all".
    A cascade gives each stage's bits, and their sum, which is an upper bound.
    A super-resolution run also upscales some images at `temperature`. The first `prove_images` are also compressed.
    `native` scores each picture whole, at its own size, and can write a map of its bits into the folder `maps`.
    `per_image` fills that field of the result with the columns name, class, bits_per_dim and png_bits_per_dim.
    """
    require(native or not maps, "--maps goes with --native.")
    if native:
        require(not run.tie, run.tied())
        require(not prove_images and not batch_size, "--native takes neither --prove nor --batch-size.")
        chosen = held_out(run, data, split, limit, unconditional, whole=True)
        each, png, files = native_bits(cast(Run, run), chosen.images, Path(maps) if maps else None)
        return replace(
            summary(run, chosen, each), native=files, per_image=table(chosen, each, png) if per_image else None
        )
    require(upscale_images >= 0, f"The number of images to upscale cannot be {upscale_images}.")
    require(prove_images is None or prove_images >= 1, f"--prove needs at least 1 image, not {prove_images}.")
    upscales = "sources" in run.conditioners and upscale_images
    if upscales:
        require_library("skimage.metrics", "scikit-image", "SSIM")
    if prove_images:
        require_library("constriction", "constriction", "--prove")
    chosen = held_out(run, data, split, limit, unconditional)
    result, images = score(run, chosen, batch_size, per_image), chosen.images
    if upscales and isinstance(run, Run):
        result = replace(result, upscaling=upscaling(run, images.spread(upscale_images)[:], temperature))
    if prove_images:
        first = images[:prove_images]
        result = replace(result, proof=prove(run, first["images"], **run.given(first)))
    return result


def score(run: Run | Cascade, chosen: HeldOut, batch_size: int | None = None, per_image: bool = False) -> Score:
    if isinstance(run, Cascade):
        owns = [bits_of_each(own, chosen.reshrunk(own.config.data.shrink).images, batch_size) for own in run.stages]
        shares = [math.prod(own.image_shape) / math.prod(run.image_shape) for own in run.stages]
        parts = zip(run.stages, shares, np.mean(owns, 1).tolist(), strict=True)
        each, stages = shares @ np.array(owns), tuple(StageScore(size_of(r), s * b, b, r.step) for r, s, b in parts)
    else:
        each, stages = bits_of_each(run, chosen.images, batch_size), ()
    nats = float(each.mean()) * math.prod(run.image_shape) * math.log(2)
    rows = table(chosen, each, png_bits_of_each(chosen.images)) if per_image else None
    return replace(summary(run, chosen, each), bound=bool(stages), stages=stages, nats_per_image=nats, per_image=rows)


def table(chosen: HeldOut, each: np.ndarray, png: np.ndarray) -> dict[str, np.ndarray]:
    names, classes = (np.array(column, object) for column in chosen.identities())
    return {"name": names, "class": classes, "bits_per_dim": each, "png_bits_per_dim": png}


def png_bits_of_each(images: Split) -> np.ndarray:
    """Codes make no picture, and so have none."""
    if images.alphabet.tokens:
        return np.full(len(images), None)
    return np.array([file_bits_per_dim(images[n : n + 1]["images"], "png") for n in range(len(images))])


def summary(run: Run | Cascade, chosen: HeldOut, each: np.ndarray) -> Score:
    source, split, images = chosen
    what = len(each), source, split, run.step, run.checkpoint, given_to(run, images), run.augmented
    pictures = len(np.unique(images.hashes)) if images.patches else None
    error = standard_error(each, images.hashes)
    return Score(float(each.mean()), error, *what, pictures=pictures)


def bits_of_each(run: Run, images: Split, batch_size: int | None = None) -> np.ndarray:
    """Each image's bits/dim."""
    batches = with_progress("Scoring", len(images), run.bits_in_batches(images.__getitem__, len(images), batch_size))
    return np.concatenate([bits.mean((1, 2, 3), dtype=np.float64) for bits in batches])


def given_to(run: Run | Cascade, images: Split) -> str | None:
    nouns = [part.noun for keyword, part in run.conditioners.items() if keyword != "labels" or images.classes]
    return " and the ".join(nouns) or None


def standard_error(each: np.ndarray, hashes: np.ndarray) -> float | None:
    """The error of the mean. A picture's patches and copies share a hash, and are not independent."""
    pictures = np.bincount(np.unique(hashes, return_inverse=True)[1], each - each.mean())
    return float(pictures.std(ddof=1)) * math.sqrt(len(pictures)) / len(each) if len(pictures) > 1 else None


def upscaling(run: Run, examples: Arrays, temperature: float) -> Upscaling:
    truths, given = examples["images"], run.given(examples)
    sources, factor = given["sources"], run.conditioners["sources"].upscale_factor
    drawn = run.upscale(temperature=temperature, **given)  # type: ignore[arg-type]
    truths, sources, drawn = map(run.alphabet.greys, (truths, sources, drawn))
    results = drawn, bicubic(sources, factor)
    return Upscaling(len(truths), temperature, *(fidelity(result, truths, sources) for result in results))


@dataclass(frozen=True)
class Comparison:
    """A comparison prints as a table, the best run first."""

    runs: dict[str, Run]
    each: dict[str, np.ndarray]  # every image's bits/dim, by run
    given: dict[str, str | None]  # what each run was told of an image
    scored: HeldOut

    @cached_property
    def names(self) -> list[str]:
        """The images' names, in the order of `each`."""
        return self.scored.identities()[0]

    def table(self, style: str = "simple") -> str:
        settings = {name: settings_of(run.config) for name, run in self.runs.items()}
        ranked = sorted(self.each, key=lambda name: self.each[name].mean())
        keys = dict.fromkeys(key for values in settings.values() for key in values)
        differing = [key for key in keys if len({values.get(key) for values in settings.values()}) > 1]
        rows = []
        for name in ranked:
            run, each = self.runs[name], self.each[name]
            notes = [f"given the {told}" for told in [self.given[name]] if told] + ["augmented"] * run.augmented
            title = f"{name} ({', '.join(notes)})" if notes else name
            # Images differ far more than runs do, so the paired difference has a much smaller error than either score.
            gap = "" if name == ranked[0] else "+" + self.with_error(each - self.each[ranked[0]])
            values = (str(settings[name].get(key, "")) for key in differing)
            rows.append([title, self.with_error(each), gap, f"{run.step:,}", *values])
        headings = ["Run", f"Bits/dim on {self.scored.images.counted()}", "Paired difference", "Step", *differing]
        return tabulate(rows, headings, style, disable_numparse=True)

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return str(self.table("html"))

    def with_error(self, each: np.ndarray) -> str:
        error = standard_error(each, self.scored.images.hashes)
        return f"{each.mean():.4f}" + ("" if error is None else f" ± {error:.4f}")


def compare(
    runs: Mapping[str, Run], data: str | Path | None = None, split: str | None = "validation", limit: int | None = None
) -> Comparison:
    """Score named runs on the same images: by default the validation split, since comparing is choosing."""
    require(runs, "There are no runs to compare.")
    require(all(isinstance(run, Run) for run in runs.values()), "A cascade's score is only a bound. Compare stages.")
    require(limit is None or limit >= 1, f"The limit must be at least 1, not {limit}.")
    chosen = {name: held_out(run, data, split) for name, run in runs.items()}
    picked = {name: own.images for name, own in chosen.items()}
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
    return Comparison(dict(runs), each, given, chosen[first]._replace(images=images))
