"""The commands that sample: sample, complete and upscale."""

from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, islice
from typing import Any

import jax
import numpy as np

import image_transformer as it
from image_transformer import hosts
from image_transformer.cascade import Cascade, load
from image_transformer.commands.outputs import require_harmless
from image_transformer.data.alphabet import Alphabet
from image_transformer.data.loading import read_codes, read_images, read_whole, sizes_in
from image_transformer.data.source import ImageShape
from image_transformer.evaluation.scores import beside_bicubic
from image_transformer.messages import UserError, counted, require, say, with_progress
from image_transformer.model.conditioners import Conditioner
from image_transformer.pictures import ARRAYS, Beside, is_one_file, save_images
from image_transformer.run import Run, folder_of
from image_transformer.sampler import as_typed, holes_in
from image_transformer.tiles import PIXELS_AT_ONCE, require_drawable

Size = tuple[int, int]  # height, width
Sizes = dict[str, Counter[Size]]  # of the pictures that each argument names


def sample(args: Namespace) -> None:
    """The sheet has a row for each label at each temperature."""
    run = load_for(args, resize=False)
    size = size_of(args) if not run.tie else None  # tiles need no model of the whole size
    run = run.resized(*size_of(args)) if args.size and run.tie else run
    chosen = list(args.label or range(len(run.classes)))
    numbers = labels_for(run, chosen, len(chosen)) if chosen else None
    images = run.blank(args.n * max(len(chosen), 1), size)
    labels = None if numbers is None else numbers.repeat(args.n)
    given = from_real_images(run, args.n, len(images)) | {"labels": labels}
    levels, shape = args.temperature or [None], images.shape[1:]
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
    run, mask = load_for(args), read_mask(args.mask) if args.mask else None
    for part in (own for keyword, own in run.conditioners.items() if keyword != "known" and is_derived(own)):
        say(f"This run is also given the {part.noun}, which is made from the whole picture.")
    sizes = sizes_of(args, run)
    if mask is not None:
        require(not args.size, "--mask returns the rest of a picture unchanged, so it takes no --size.")
        for name, (height, width) in ((own, size) for own in sizes for size in sizes[own]):
            both = f"{name} is {width} x {height}, and the mask {mask.shape[1]} x {mask.shape[0]}"
            require((height, width) == mask.shape, f"{both}. They must have one size.")
        require(not run.tie or mask.shape == run.image_shape[:2], run.tied("inpaint"))
    if keeps_size(args, run) or (mask is not None and not run.tie):
        return at_own_size(args, run, sizes, partial(run.complete, keep_rows=args.keep_rows, mask=mask), 1)
    if run.tie and not args.size and any(own.keys() != {run.image_shape[:2]} for own in sizes.values()):
        say(run.tied())
    pictures, count = (
        np.concatenate([read_at(name, run.image_shape, run.alphabet) for name in args.images]),
        args.n or 4,
    )
    labels, images = labels_for(run, args.label, len(pictures) * count), pictures.repeat(count, 0)
    batches = run.completions(
        images, args.keep_rows, args.temperature, *options(args), args.average, labels=labels, mask=mask
    )
    shown = run.alphabet.greys(pictures)
    before = {"kept": np.where(holes_in(pictures, args.keep_rows, mask)[..., None], np.uint8(128), shown)}
    if part := run.conditioners.get("sources"):
        before["given"] = part.derive(shown).repeat(part.upscale_factor, 1).repeat(part.upscale_factor, 2)
    write(args, run, batches, len(images), [""] * len(pictures), Beside(before, {"original": shown}), labels)


def upscale(args: Namespace) -> None:
    run = load_for(args)
    enlarges = isinstance(run, Cascade) or "sources" in run.conditioners
    require(enlarges, f"{args.run} is not a super-resolution model, as pretrained:upscale is.")
    sizes = sizes_of(args, run)
    if isinstance(run, Cascade):  # the smallest picture decides where it starts, and a truth passes all the stages
        inputs = [size for own in sizes.values() for size in own if not is_truth(size, run)]
        run = run.upscaler_for(min(inputs, key=min, default=(0, 0)))
    if keeps_size(args, run):
        return at_own_size(args, run, sizes, run.upscale, run.conditioners["sources"].upscale_factor)
    usual = {run.conditioners["sources"].shape[:2], run.image_shape[:2]}
    if run.tie and not args.size and any(own.keys() - usual for own in sizes.values()):
        say(run.tied("upscale"))
    small_images, known = zip(*(source_and_truth(name, sizes[name], run) for name in args.images), strict=True)
    factor = run.image_shape[0] // (sources := np.concatenate(small_images)).shape[1]
    blanks = [np.full((len(small), *run.image_shape), run.alphabet.levels - 1, np.uint8) for small in small_images]
    truths = np.concatenate([blank if truth is None else truth for truth, blank in zip(known, blanks, strict=True)])
    greys = run.alphabet.greys
    beside = beside_bicubic(greys(sources), factor, greys(truths) if any(own is not None for own in known) else None)
    each = args.n or 4
    labels = labels_for(run, args.label, count := len(sources) * each)
    given: Any = from_real_images(run, each, count) | {"labels": labels, "sources": sources.repeat(each, 0)}
    temperature = run.upscaling_temperature if args.temperature is None else args.temperature
    batches = run.completions(run.blank(count), 0, temperature, *options(args), args.average, **given)
    write(args, run, batches, count, [""] * len(sources), beside, labels)


def sizes_of(args: Namespace, run: Run | Cascade) -> Sizes:
    if run.alphabet.tokens:  # reading refuses any other size
        return {name: Counter([run.image_shape[:2]]) for name in args.images}
    return {name: sizes_in(name) for name in args.images}


def keeps_size(args: Namespace, run: Run | Cascade) -> bool:
    """A run that learned from whole images, shrunk to its size, needs other pictures shrunk likewise."""
    return not run.tie and run.config.data.fit == "patches" and not args.size


def at_own_size(
    args: Namespace, run: Run | Cascade, found: Sizes, draw: Callable[..., np.ndarray], factor: int
) -> None:
    """Pictures of one size that follow each other are drawn together, as far as memory allows."""
    sizes, each = sum((found[name] for name in args.images), Counter[Size]()), args.n or 1
    for height, width in sizes:
        require_drawable(factor * height, factor * width)
        require((vars(args).get("keep_rows") or 0) <= height, f"A picture has only {counted(height, 'row')} to keep.")
    require(len(sizes) == 1 or not is_one_file(args.out), "Pictures of several sizes need a folder as --out.")
    labels = labels_for(run, args.label, count := each * sizes.total())
    draw = partial(
        draw, **{name: vars(args)[name] for name in ("temperature", "top_k", "top_p", "guidance", "average")}
    )

    def batches() -> Iterator[np.ndarray]:
        done, copies = (
            0,
            (
                copy
                for picture in read_whole(args.images, run.image_shape[2], run.alphabet)
                for copy in [picture] * each
            ),
        )
        for shape, alike in groupby(copies, np.shape):
            while group := list(islice(alike, max(PIXELS_AT_ONCE // (factor**2 * shape[0] * shape[1]), 1))):
                # The first result is that of the Python call with the same seed.
                seed = np.random.SeedSequence([args.seed, done]).generate_state(1)[0] if done else args.seed
                yield draw(np.stack(group), labels=None if labels is None else labels[done:][: len(group)], seed=seed)
                done += len(group)

    (height, width), *_ = sizes
    shape = factor * height, factor * width, run.image_shape[2]
    write(args, run, batches(), count, [""] * sizes.total(), None, labels, shape, framed=count > 1)


def read_mask(name: str) -> np.ndarray:
    masks = read_images(name, None, 1)[..., 0] >= 128
    require(len(masks) == 1, f"--mask takes one picture, and {name} has {len(masks):,}.")
    require(masks.any(), f"The mask {name} has no white, so there is nothing to draw.")
    require(not masks.all(), f"The mask {name} is all white or transparent, so nothing would be kept. Paint on black.")
    return masks[0]


def load_for(args: Namespace, resize: bool = True) -> Run | Cascade:
    require(args.n is None or args.n >= 1, f"-n must be at least 1, not {args.n}.")
    require_harmless(args.out, [folder_of(args.run)], [*getattr(args, "images", ()), getattr(args, "mask", None)])
    run = load(args.run, checkpoint=args.checkpoint)
    require(run.label_names or args.label is None, "This run is not class-conditional, so it takes no --label.")
    require(not args.size or len(args.size) <= 2, "--size takes a side, or a height and a width.")
    return run.resized(*size_of(args)) if args.size and resize else run


def size_of(args: Namespace) -> Any:
    return args.size and (args.size[0], args.size[-1])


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


def read_at(name: str, shape: ImageShape, alphabet: Alphabet) -> np.ndarray:
    return (
        read_codes(name, shape, alphabet)
        if alphabet.tokens
        else read_images(name, shape[:2], shape[2], alphabet.levels)
    )


def is_truth(size: Size, run: Run | Cascade) -> bool:
    return size[0] >= run.image_shape[0] and size[1] >= run.image_shape[1]


def source_and_truth(name: str, sizes: Iterable[Size], run: Run | Cascade) -> tuple[np.ndarray, np.ndarray | None]:
    """A picture as large as the model's output is the truth, and is shrunk. A smaller one is the input."""
    small = run.conditioners["sources"].shape
    if not all(is_truth(size, run) for size in sizes):
        return read_at(name, small, run.alphabet), None
    truths = read_at(name, run.image_shape, run.alphabet)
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
    shape: tuple[int, ...] | None = None,
    framed: bool = True,
) -> None:
    if args.out.suffix.lower() not in ARRAYS:  # an array holds the model's own values
        run.alphabet.require_pictures("Any --out but an .npy or an .npz")
        batches = map(run.alphabet.greys, batches)
    with hosts.together():
        sampled = chain.from_iterable(with_progress("Sampling", total, batches))
        try:
            if hosts.is_first():
                save_images(
                    args.out,
                    sampled,
                    (total, *(shape or run.image_shape)),
                    rows,
                    beside,
                    classes,
                    framed,
                    run.alphabet.dtype,
                )
        finally:
            if jax.process_count() > 1:  # each host needs all the others until the last batch
                deque(sampled, maxlen=0)
    origin = f"step {run.step:,}, the {run.checkpoint} checkpoint"
    if isinstance(run, Cascade):
        origin = f"{counted(len(run.stages), 'stage')}, at their {run.checkpoint} checkpoints"
    say(f"Wrote {counted(total, 'image')} from {origin}, to {args.out}.")
