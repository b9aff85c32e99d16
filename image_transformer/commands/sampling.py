"""The commands that sample: sample, complete and upscale."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import jax
import numpy as np

import image_transformer as it
from image_transformer import hosts
from image_transformer.cascade import Cascade, load
from image_transformer.commands.outputs import require_harmless
from image_transformer.data.loading import read_images, sizes_in
from image_transformer.data.source import ImageShape
from image_transformer.evaluation.scores import beside_bicubic
from image_transformer.messages import UserError, counted, require, say, with_progress
from image_transformer.model.conditioners import Conditioner
from image_transformer.pictures import Beside, save_images
from image_transformer.run import Run, folder_of
from image_transformer.sampler import as_typed


def sample(args: Namespace) -> None:
    """The sheet has a row for each label at each temperature."""
    run = load_for(args)
    chosen = list(args.label or range(len(run.classes)))
    numbers = labels_for(run, chosen, len(chosen)) if chosen else None
    images = run.blank(args.n * max(len(chosen), 1))
    labels = None if numbers is None else numbers.repeat(args.n)
    given = from_real_images(run, args.n, len(images)) | {"labels": labels}
    levels, shape = args.temperature or [None], run.image_shape
    draw: Any = run.sample_in_batches
    if args.stages:
        if not isinstance(run, Cascade):
            raise UserError(f"--stages is for a cascade, which {args.run} is not.")
        draw, shape = partial(side_by_side, run), (shape[0], len(run.stages) * shape[1], shape[2])
    batches = [draw(images, 0, level, *options(args), **given) for level in levels]
    temperatures = [f"temperature {as_typed(level)}" for level in levels] if len(levels) > 1 else [""]
    names = [""] if numbers is None else [run.label_names[number] for number in numbers]
    rows = [", ".join(filter(None, (name, temperature))) for temperature in temperatures for name in names]
    classes = None if labels is None else np.tile(labels, len(batches))
    write(args, run, chain(*batches), len(batches) * len(images), rows if any(rows) else [], None, classes, shape)


def side_by_side(run: Cascade, *arguments: Any, **given: Any) -> Iterator[np.ndarray]:
    def enlarged(images: np.ndarray) -> np.ndarray:
        return images.repeat(factor := run.image_shape[0] // images.shape[1], 1).repeat(factor, 2)

    return (np.concatenate(list(map(enlarged, sizes)), 2) for sizes in run.stages_in_batches(*arguments, **given))


def options(args: Namespace) -> tuple[Any, Any, int, Any]:
    return args.top_k, args.top_p, args.seed, args.guidance


def complete(args: Namespace) -> None:
    run = load_for(args)
    pictures = np.concatenate([read_at(name, run.image_shape) for name in args.images])
    labels = labels_for(run, args.label, len(pictures) * args.n)
    images = pictures.repeat(args.n, 0)
    batches = run.sample_in_batches(images, args.keep_rows, args.temperature, *options(args), labels=labels)
    kept = pictures.copy()
    kept[:, args.keep_rows :] = 128
    before = {"kept": kept}
    for part in filter(is_derived, run.conditioners.values()):
        say(f"This run is also given the {part.noun}, which is made from the whole picture.")
    if part := run.conditioners.get("sources"):
        before["given"] = part.derive(pictures).repeat(part.upscale_factor, 1).repeat(part.upscale_factor, 2)
    write(args, run, batches, len(images), [""] * len(pictures), Beside(before, {"original": pictures}), labels)


def upscale(args: Namespace) -> None:
    run = load_for(args)
    if isinstance(run, Cascade):  # the smallest picture decides where it starts, and a truth passes all the stages
        sizes = [size for name in args.images for size in sizes_in(name) if not is_truth(size, run)]
        run = run.upscaler_for(min(sizes, key=min, default=(0, 0)))
    require("sources" in run.conditioners, f"{args.run} is not a super-resolution model.")
    small_images, known = zip(*(source_and_truth(name, run) for name in args.images), strict=True)
    factor = run.image_shape[0] // (sources := np.concatenate(small_images)).shape[1]
    blanks = [np.full((len(small), *run.image_shape), 255, np.uint8) for small in small_images]
    truths = np.concatenate([blank if truth is None else truth for truth, blank in zip(known, blanks, strict=True)])
    beside = beside_bicubic(sources, factor, truths if any(truth is not None for truth in known) else None)
    temperature, count = (
        run.upscaling_temperature if args.temperature is None else args.temperature,
        len(sources) * args.n,
    )
    labels = labels_for(run, args.label, count)
    given: Any = from_real_images(run, args.n, count) | {"labels": labels, "sources": sources.repeat(args.n, 0)}
    batches = run.sample_in_batches(run.blank(count), 0, temperature, *options(args), **given)
    write(args, run, batches, count, [""] * len(sources), beside, labels)


def load_for(args: Namespace) -> Run | Cascade:
    require(args.n >= 1, f"-n must be at least 1, not {args.n}.")
    require_harmless(args.out, [folder_of(args.run)], getattr(args, "images", ()))
    run = load(args.run, checkpoint=args.checkpoint)
    require(run.label_names or args.label is None, "This run is not class-conditional, so it takes no --label.")
    require(not args.size or len(args.size) <= 2, "--size takes a side, or a height and a width.")
    return run.resized(args.size[0], args.size[-1]) if args.size else run


def labels_for(run: Run | Cascade, labels: Any, count: int) -> np.ndarray | None:
    if run.classes and labels is None and run.label_names == run.classes:
        say("With no --label, the images take the classes in turn.")
    return run.inputs(run.blank(count), True, labels=labels).get("labels")


def is_derived(conditioner: Conditioner) -> bool:
    return conditioner.default(1, sampling=True) is None


def from_real_images(run: Run | Cascade, columns: int, count: int) -> dict[str, Any]:
    """An input that no option gives is taken from validation images, one for each column."""
    parts = {keyword: part for keyword, part in run.conditioners.items() if is_derived(part) and not part.command}
    if not parts:
        return {}
    say(f"The {' and the '.join(part.noun for part in parts.values())} of each column is that of a validation image.")
    real = it.examples(run, columns, split="validation")
    return {keyword: real[keyword][np.arange(count) % columns % len(real["images"])] for keyword in parts}


def read_at(name: str, shape: ImageShape) -> np.ndarray:
    return read_images(name, shape[:2], shape[2])


def is_truth(size: tuple[int, int], run: Run | Cascade) -> bool:
    return size[0] >= run.image_shape[0] and size[1] >= run.image_shape[1]


def source_and_truth(name: str, run: Run | Cascade) -> tuple[np.ndarray, np.ndarray | None]:
    """A picture as large as the model's output is the truth, and is shrunk. A smaller one is the input."""
    sizes, small = sizes_in(name), run.conditioners["sources"].shape
    if not all(is_truth(size, run) for size in sizes):
        return read_at(name, small), None
    truths = read_at(name, run.image_shape)
    say(f"{name} is taken as the truth, and shrunk to the model's input size, {small[1]} x {small[0]}.")
    return run.given({"images": truths, "labels": np.zeros(len(truths), int)})["sources"], truths


def write(
    args: Namespace,
    run: Run | Cascade,
    batches: Iterable[np.ndarray],
    total: int,
    rows: Sequence[str],
    beside: Beside | None = None,
    classes: np.ndarray | None = None,
    shape: ImageShape | None = None,
) -> None:
    with hosts.together():
        sampled = chain.from_iterable(with_progress("Sampling", total, batches))
        try:
            if hosts.is_first():
                save_images(args.out, sampled, (total, *(shape or run.image_shape)), rows, beside, classes)
        finally:
            if jax.process_count() > 1:  # each host needs all the others until the last batch
                deque(sampled, maxlen=0)
    origin = f"step {run.step:,}, the {run.checkpoint} checkpoint"
    if isinstance(run, Cascade):
        origin = f"{counted(len(run.stages), 'stage')}, at their {run.checkpoint} checkpoints"
    say(f"Wrote {counted(total, 'image')} from {origin}, to {args.out}.")
