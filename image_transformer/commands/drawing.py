"""The commands that draw: sample, complete and upscale."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import jax
import numpy as np

from image_transformer import hosts
from image_transformer.commands.outputs import require_harmless
from image_transformer.config import ImageShape
from image_transformer.data.loading import read_images, sizes_in
from image_transformer.errors import require
from image_transformer.layers.sampling import Sampling
from image_transformer.measuring.upscaling import beside_bicubic
from image_transformer.messages import counted, progress, say
from image_transformer.model.small_image import shrink
from image_transformer.pictures import Beside, save_images
from image_transformer.trained.inputs import label_numbers, require_count
from image_transformer.trained.run import Run, folder_of, load


def sample(args: Namespace) -> None:
    """A row for each label at each temperature."""
    run = load_for(args)
    require(run.label_names or not args.label, "This run is not class-conditional, so it takes no --label.")
    chosen = args.label or range(len(run.classes))
    numbers = label_numbers(list(chosen), run.label_names, len(chosen))
    images = run.blank(args.n * max(len(numbers), 1))
    labels = numbers.repeat(args.n) if run.classes else None
    batches = [
        run.draw_in_batches(images, 0, Sampling(t, args.top_k, args.top_p), args.seed, labels, guidance=args.guidance)
        for t in args.temperature
    ]
    temperatures = [f"temperature {t:g}" for t in args.temperature] if len(batches) > 1 else [""]
    names = [run.label_names[number] for number in numbers] or [""]
    rows = [", ".join(filter(None, (name, temperature))) for temperature in temperatures for name in names]
    classes = None if labels is None else np.tile(labels, len(batches))
    write(args, run, chain(*batches), len(batches) * len(images), rows if any(rows) else [], classes=classes)


def complete(args: Namespace) -> None:
    run = load_for(args)
    pictures = np.concatenate([read_at(name, run.image_shape) for name in args.images])
    if run.classes and args.label is None and not run.config.model.label_dropout:
        say("With no --label, the completions take the classes in turn.")
    require_count(len(pictures) * args.n)
    sampling, images = Sampling(args.temperature, args.top_k, args.top_p), pictures.repeat(args.n, 0)
    labels = run.drawing_labels(args.label, len(images))
    batches = run.draw_in_batches(images, args.keep_rows, sampling, args.seed, labels, guidance=args.guidance)
    kept = pictures.copy()
    kept[:, args.keep_rows :] = 128
    before = {"kept": kept}
    if run.config.model.conditioning == "small_image":
        say("This is a super-resolution run, so it is also given the whole picture, shrunk.")
        factor = run.config.model.upscale_factor
        before["given"] = shrink(pictures, factor).repeat(factor, 1).repeat(factor, 2)
    write(args, run, batches, len(images), [""] * len(pictures), Beside(before, {"original": pictures}), labels)


def upscale(args: Namespace) -> None:
    run = load_for(args)
    require(run.config.model.conditioning == "small_image", f"{args.run} is not a super-resolution model.")
    small_images, known = zip(*(source_and_truth(name, run) for name in args.images), strict=True)
    sources = np.concatenate(small_images)
    blanks = [np.full((len(small), *run.image_shape), 255, np.uint8) for small in small_images]
    truths = np.concatenate([blank if truth is None else truth for truth, blank in zip(known, blanks, strict=True)])
    beside = beside_bicubic(
        sources, run.config.model.upscale_factor, truths if any(t is not None for t in known) else None
    )
    sampling, count = Sampling(args.temperature, args.top_k, args.top_p), len(sources) * args.n
    batches = run.draw_in_batches(run.blank(count), 0, sampling, args.seed, sources=sources.repeat(args.n, 0))
    write(args, run, batches, count, [""] * len(sources), beside)


def load_for(args: Namespace) -> Run:
    require(args.n >= 1, f"-n must be at least 1, not {args.n}.")
    require_harmless(args.out, [folder_of(args.run)], getattr(args, "images", ()))
    run = load(args.run, checkpoint=args.checkpoint)
    require(not args.size or len(args.size) <= 2, "--size takes a side, or a height and a width.")
    return run.resized(args.size[0], args.size[-1]) if args.size else run


def read_at(name: str, shape: ImageShape) -> np.ndarray:
    return read_images(name, shape[:2], shape[2])


def source_and_truth(name: str, run: Run) -> tuple[np.ndarray, np.ndarray | None]:
    """A picture as large as the model's output is the truth, and is shrunk. A smaller one is the input."""
    sizes, small = sizes_in(name), run.model.source_shape
    if any(height < run.image_shape[0] or width < run.image_shape[1] for height, width in sizes):
        return read_at(name, small), None
    truths = read_at(name, run.image_shape)
    say(f"{name} is taken as the truth, and shrunk to the model's input size, {small[1]} x {small[0]}.")
    return shrink(truths, run.config.model.upscale_factor), truths


def write(
    args: Namespace,
    run: Run,
    batches: Iterable[np.ndarray],
    total: int,
    rows: Sequence[str],
    beside: Beside | None = None,
    classes: np.ndarray | None = None,
) -> None:
    def images() -> Iterator[np.ndarray]:
        with progress("Drawing", total) as bar:
            for batch in batches:
                bar.update(len(batch))
                yield from batch

    with hosts.together():
        drawn = images()
        try:
            if hosts.is_first():
                save_images(args.out, drawn, (total, *run.image_shape), rows, beside, classes)
        finally:
            if jax.process_count() > 1:  # each host needs all the others until the last batch
                deque(drawn, maxlen=0)
    say(f"Wrote {counted(total, 'image')} from step {run.step:,}, the {run.checkpoint} checkpoint, to {args.out}.")
