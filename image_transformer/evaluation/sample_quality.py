"""How much samples look like real images, which likelihood does not tell: distances in DINOv2's features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from tabulate import tabulate

from image_transformer.cascade import Cascade, load
from image_transformer.constants import FEATURE_SIDE, FEATURES, QUALITY_SAMPLES, REFERENCE_IMAGES
from image_transformer.data.dataset import Split
from image_transformer.data.loading import open_dataset, sizes_in
from image_transformer.data.source import DataConfig
from image_transformer.data.splits import listed
from image_transformer.evaluation.dinov2 import Dinov2
from image_transformer.evaluation.held_out import nearest_among, pick_images, unseen
from image_transformer.messages import counted, require, require_library, say, with_progress
from image_transformer.run import Run, is_shipped
from image_transformer.sampler import Level, as_typed
from image_transformer.training.folder import RunFolder

Features = Float[np.ndarray, "images features"]
NEIGHBOURS = 3  # a point's ball reaches this many of its own set, for precision and recall
CROWD, NEAR = 20, 1 / 3  # a near copy is this much nearer to one training image than to its next nearest
MOST_IMAGES = 50_000  # on each side
CHUNK_PAIRS = 2**24  # of images, held at once
CLOSEST = 16  # samples that are kept to be shown


def frechet_distance(first: Features, second: Features) -> float:
    """The distance between Gaussians fitted to the two sets (Heusel et al. 2017)."""
    p, q = np.cov(first.T), np.cov(second.T)
    values, vectors = np.linalg.eigh(p)
    root = vectors * np.sqrt(values.clip(0))
    shared = np.sqrt(np.linalg.eigvalsh(root.T @ q @ root).clip(0)).sum()
    return float(np.square(first.mean(0) - second.mean(0)).sum() + np.trace(p + q) - 2 * shared)


def in_chunks(rows: Features, columns: Features) -> list[Features]:
    return np.array_split(rows, -(-len(rows) * len(columns) // CHUNK_PAIRS))


def kernel_distance(first: Features, second: Features) -> float:
    """The unbiased squared MMD under a cubic kernel (Bińkowski et al. 2018), over all pairs."""

    def kernel(products: np.ndarray) -> float:
        return float(((products / first.shape[1] + 1) ** 3).sum())

    def total(rows: Features, columns: Features) -> float:
        return sum(kernel(chunk @ columns.T) for chunk in in_chunks(rows, columns))

    within = ((total(x, x) - kernel(np.square(x).sum(1))) / (len(x) * (len(x) - 1)) for x in (first, second))
    return sum(within) - 2 * total(first, second) / (len(first) * len(second))


def share_within(points: Features, others: Features) -> float:
    """The share of the points that lie in some ball around one of the others (Kynkäänniemi et al. 2019)."""

    def squares(rows: Features) -> Iterator[np.ndarray]:
        for chunk in in_chunks(rows, others):
            yield np.square(chunk).sum(1)[:, None] - 2 * chunk @ others.T + np.square(others).sum(1)

    radii = np.concatenate([np.partition(own, NEIGHBOURS)[:, NEIGHBOURS] for own in squares(others)])
    return float(np.concatenate([(own <= radii).any(1) for own in squares(points)]).mean())


@dataclass(frozen=True)
class Figures:
    images: int
    frechet: float
    kernel: float
    precision: float
    recall: float
    recognised: float | None  # by a classifier of real images, as the class that each was sampled for
    copies: int  # how many are near copies of training images
    closest: np.ndarray = field(repr=False, compare=False)  # [images, 4, H, W, C]: each before its 3 nearest

    def numbers(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "closest" and value is not None}


class Row(NamedTuple):
    temperature: Level
    guidance: Level
    figures: Figures

    @property
    def title(self) -> str:
        if self.temperature is None:
            return "samples"
        return f"temperature {as_typed(self.temperature)}; guidance {as_typed(self.guidance)}"


@dataclass(frozen=True)
class SampleQuality:
    """It prints as a table. Held-out real images show the best that is possible at their count."""

    rows: list[Row]
    real: Figures
    features: str
    reference_images: int
    data: str

    def records(self) -> list[dict[str, Any]]:
        shared = {"real": self.real.numbers(), **{key: vars(self)[key] for key in ("features", "reference_images")}}
        return [{"temperature": t, "guidance": g, **figures.numbers(), **shared} for t, g, figures in self.rows]

    def table(self, style: str = "simple") -> str:
        def cells(title: str, own: Figures) -> list[str]:
            shares = ("" if share is None else f"{share:.1%}" for share in (own.precision, own.recall, own.recognised))
            return [title, f"{own.images:,}", f"{own.frechet:.1f}", f"{own.kernel:.3g}", *shares, f"{own.copies:,}"]

        headings = ["", "Images", "Fréchet", "Kernel", "Precision", "Recall", "Recognised", "Near copies"]
        rows = [cells("real validation images", self.real), *(cells(row.title, row.figures) for row in self.rows)]
        return tabulate(rows, headings, style, disable_numparse=True, colalign=["left", *["right"] * 7])

    def __repr__(self) -> str:
        reference = f"Against {self.reference_images:,} training images of {self.data}, in {self.features}."
        return f"{self.table()}\n{reference}"

    def _repr_html_(self) -> str:
        return str(self.table("html"))


class Judge:
    """The judge compares images with the training set."""

    def __init__(self, network: Dinov2, training: Split, count: int, by_class: bool) -> None:
        from sklearn.linear_model import LogisticRegression  # slow to import

        self.network, self.training, self.classes = network, training, training.classes
        reference = training.spread(count)[:]
        require(len(reference["images"]) > NEIGHBOURS, f"Quality needs over {NEIGHBOURS} training images.")
        self.reference, known = network.cached(reference["images"]).astype(float), reference["labels"] >= 0
        self.classifier = None
        if by_class and len(np.unique(reference["labels"][known])) > 1:
            self.classifier = LogisticRegression(C=0.01, max_iter=500)
            self.classifier.fit(self.reference[known], reference["labels"][known])

    def __call__(self, images: np.ndarray, names: np.ndarray, real: bool = False) -> Figures:
        """`names` are those of the images' classes."""
        require(len(images) > NEIGHBOURS, f"Quality needs over {NEIGHBOURS} {'validation ' * real}images.")
        x = (self.network.cached if real else self.network)(images).astype(float)
        recognised, known = None, np.array([name in self.classes for name in names], bool)
        if self.classifier and known.any():
            guesses = np.array(self.classes, object)[self.classifier.predict(x[known])]
            recognised = float(np.mean(guesses == names[known]))

        # A model that was trained on mirrored images may copy those.
        places, distances = nearest_among(self.training, np.concatenate([images, images[:, :, ::-1]]), CROWD + 1)
        ratios = (distances[:, 0] / distances[:, 1:].mean(1).clip(1e-9)).reshape(2, -1)
        shown = ratios.min(0).argsort(kind="stable")[:CLOSEST]
        neighbours = self.training[places[shown + len(images) * ratios.argmin(0)[shown], :3]]["images"]
        return Figures(
            images=len(images),
            frechet=frechet_distance(x, self.reference),
            kernel=kernel_distance(x, self.reference),
            precision=share_within(x, self.reference),
            recall=share_within(self.reference, x),
            recognised=recognised,
            copies=int((ratios.min(0) < NEAR).sum()),
            closest=np.concatenate([images[shown, None], neighbours], 1),
        )


def quality(
    run: Run | Cascade | np.ndarray | str | Path,
    data: str | Path | None = None,
    count: int | None = None,
    temperatures: Sequence[Level] = (None,),
    guidances: Sequence[Level] = (None,),
    seed: int = 0,
    features: str = FEATURES,
    side: int = FEATURE_SIDE,
    reference: int = REFERENCE_IMAGES,
    labels: np.ndarray | None = None,
) -> SampleQuality:
    """Compare `count` samples, at each temperature and guidance, with `reference` training images.

    The samples take their classes or other inputs from validation images. In place of a run, any model's samples can
    be given with their `data`: a folder, a file of arrays, or an array with its `labels`.
    """
    for number in (QUALITY_SAMPLES if count is None else count, reference):
        require(NEIGHBOURS < number <= MOST_IMAGES, f"Quality takes from 4 to {MOST_IMAGES:,} images, not {number:,}.")
    require_library("sklearn", "scikit-learn", "Quality")
    if isinstance(run, str | Path) and names_a_run(run):
        run = load(run)
    if isinstance(run, Run | Cascade):
        run.alphabet.require_pictures("Sample quality")
        require(labels is None, "A run's samples take their labels from validation images.")
        source, _, training = pick_images(run, data, "train")
        _, validation = unseen(run.folder.training_hashes(), *pick_images(run, data, "validation")[1:])
        given, names = conditions(run, validation, count := count or QUALITY_SAMPLES)
        levels = [levels_of(run, *pair) for pair in product(temperatures, guidances)]
        sets: list[tuple[Level, Level, Any]] = [
            (
                *own,
                map(
                    run.alphabet.greys,
                    run.sample_in_batches(run.blank(count), 0, own[0], None, None, seed, own[1], **given),
                ),
            )
            for own in levels
        ]
        training, validation = (replace(own, at_full_contrast=True) for own in (training, validation))
    else:
        require(data, "Name the real images that these samples are to be compared with, by --data.")
        require([*temperatures, *guidances] == [None] * 2, "Stored samples take no temperature and no guidance.")
        samples = read_samples(run, labels).spread(count or MOST_IMAGES)
        dataset = open_dataset(DataConfig(source=str(data)), samples[:1]["images"].shape[1:])
        splits, source, count = dataset.splits(), dataset.source, len(samples)
        training, validation, names = splits["train"], splits["validation"], class_names(samples, dataset.classes)
        sets = [(None, None, iter([stored := samples[:]["images"]]))]
        if stored.max() < 128:
            say("The samples are all dark. If they have fewer levels, write them as a folder, which has full contrast.")

    judge = Judge(Dinov2(features, side), training, reference, any(name in training.classes for name in names))
    if len(validation := validation.spread(count)) < count:
        say(f"There are only {validation.counted(kind='validation')}. With fewer images, a Fréchet distance is higher.")
    real, rows = judge(validation[:]["images"], class_names(validation, validation.classes), real=True), []
    for temperature, guidance, batches in sets:
        images = np.concatenate(list(with_progress("Sampling", count, batches)))
        rows.append(Row(temperature, guidance, judge(images, names)))
    return SampleQuality(rows, real, judge.network.title, len(judge.reference), source)


def names_a_run(path: str | Path) -> bool:
    """Any other path is one of stored samples."""
    folder = RunFolder(path)
    require(is_shipped(path) or folder.path.exists(), f"There is no run and there are no samples at {path}.")
    return is_shipped(path) or folder.record_file.is_file()


def conditions(run: Run | Cascade, validation: Split, count: int) -> tuple[dict[str, Any], np.ndarray]:
    """The inputs of a run's samples, and each one's class by the name that the real images have for it."""
    real, classes = validation.spread(count), run.classes
    arrays = real[np.arange(count) % len(real)]
    if not classes:
        return run.given(arrays | {"labels": np.full(count, -1)}), np.full(count, None)
    if (real.labels >= 0).all() and set(real.classes_present) <= set(classes):
        labels = real.numbered(classes, "the validation split").labels[np.arange(count) % len(real)]
    else:
        labels = np.arange(count) % len(classes)
    by_number = set(real.classes) == set(map(str, range(len(classes)))) and set(real.classes).isdisjoint(classes)
    return run.given(arrays | {"labels": labels}), (
        labels.astype(str) if by_number else np.array(classes)[labels]
    ).astype(object)


def levels_of(run: Run | Cascade, temperature: Level, guidance: Level) -> tuple[Level, Level]:
    """The temperature and the guidance as they were given, or else the run's own."""
    own = run.levels(run.upscaling_temperature if "sources" in run.conditioners else None, None)
    return own[0] if temperature is None else temperature, own[1] if guidance is None else guidance


def read_samples(samples: np.ndarray | str | Path, labels: np.ndarray | None) -> Split:
    if not isinstance(samples, np.ndarray):
        require(labels is None, "Stored samples have their labels in subfolders, or as an array in their .npz.")
        (height, width), *others = sizes_in(str(samples))
        require(not others, f"The samples in {samples} differ in size. Name images of one size.")
        dataset = open_dataset(DataConfig(source=str(samples), size=height, width=width))
        require(len(dataset.given) == 1, f"{samples} has splits. Name one folder or file of samples.")
        return dataset.first
    fits = samples.dtype == np.uint8 and samples.ndim == 4 and samples.shape[3] in (1, 3) and samples.size
    require(fits, f"Samples are uint8 [N, H, W, 1 or 3], not {samples.dtype} of shape {list(samples.shape)}.")
    if labels is None:
        return Split.of(samples)
    require(np.shape(labels) == samples.shape[:1], f"Give {counted(len(samples), 'label')}, one for each sample.")
    classes, numbers = np.unique(np.asarray(labels).astype(str), return_inverse=True)
    return replace(Split.of(samples), labels=numbers, classes=tuple(classes.tolist()))


def class_names(images: Split, classes: Sequence[str]) -> np.ndarray:
    """Each image's class among these, which a label gives by its name or else by its number, or None."""
    numbered = {str(number): name for number, name in enumerate(classes)}
    table = {name: name for name in classes} if set(images.classes) <= set(classes) else numbered
    if unknown := [name for name in images.classes if name not in table]:
        say(f"The real images have no class {listed(unknown)}, so those samples do not count towards 'recognised'.")
    return np.array([*map(table.get, images.classes), None, None], object)[images.labels]
