"""The calls that sample, which a run and a cascade of runs share."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from image_transformer.data.alphabet import USUAL, Alphabet
from image_transformer.data.source import ImageShape
from image_transformer.messages import require
from image_transformer.tiles import require_drawable
from image_transformer.training.batches import Arrays, joined

MOST_IMAGES, MOST_AVERAGED = 10**7, 10**4  # in one call
VALUES_AVERAGED_AT_ONCE = 2**25
Labels = int | str | Sequence[int | str] | np.ndarray | None
Sources = np.ndarray | None
# A temperature or a guidance: None for the run's own, and for a cascade one for all the stages or one for each.
Level = float | Sequence[float] | None


class Sampler:
    """Images are uint8 arrays of [N, H, W, C], and each conditioner takes its input by a keyword.

    Their values are from 0 to data.levels - 1. Codes may be of any integer type, and come back as uint16 if they must.

    `labels` is one class's name or number for all the images, or one for each. `sources` are the low-resolution images;
    where there are whole images, it can shrink those.
    """

    name: str
    image_shape: ImageShape
    alphabet: Alphabet
    conditioners: dict[str, Any]
    upscaling_temperature: float | None = None
    tie: str  # what ties it to one size, if anything

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes that the model can be given, in the order of their numbers."""
        return getattr(self.conditioners.get("labels"), "classes", ())

    @property
    def label_names(self) -> tuple[str, ...]:
        """The classes, and "any" if the model was trained with label dropout."""
        return getattr(self.conditioners.get("labels"), "names", ())

    def sample(
        self,
        count: int = 16,
        temperature: Level = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        labels: Labels = None,
        sources: Sources = None,
        guidance: Level = None,
        **given: Any,
    ) -> np.ndarray:
        """Sample images, uint8 [count, H, W, C]. Temperature 0 is greedy.

        Temperature 1 with guidance 1 is the model's own distribution. That is the default, but a cascade has its own.
        """
        return self.complete(self.blank(count), 0, temperature, top_k, top_p, seed, labels, sources, guidance, **given)

    def upscale(
        self,
        sources: np.ndarray,
        temperature: Level = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        average: int = 1,
        **given: Any,
    ) -> np.ndarray:
        """Super-resolution: sample one image, uint8 [N, H, W, C], for each low-resolution one."""
        temperature = self.upscaling_temperature if temperature is None else temperature
        upscaler, size = self.upscaler_for(np.shape(sources)[1:]), None
        if (part := upscaler.conditioners.get("sources")) and np.ndim(sources) == 4:
            size = [part.upscale_factor * side for side in np.shape(sources)[1:3]]
            takes = not self.tie or np.shape(sources)[1:3] == part.shape[:2]
            require(takes, f"This run takes sources of shape [N, {str(part.shape)[1:-1]}]. {self.tied('upscale')}")
        blank = upscaler.blank(len(sources), None if self.tie else size)
        return upscaler.complete(blank, 0, temperature, top_k, top_p, seed, sources=sources, average=average, **given)

    def complete(
        self,
        images: np.ndarray,
        keep_rows: int | None = None,
        temperature: Level = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        labels: Labels = None,
        sources: Sources = None,
        guidance: Level = None,
        mask: np.ndarray | None = None,
        average: int = 1,
        **given: Any,
    ) -> np.ndarray:
        """Keep each image's top rows and sample the rest. Repeat an image to get several completions.

        Or sample where a `mask`, bool [H, W] or [N, H, W], is true. A result is the mean of `average` samples.
        """
        given |= {"labels": labels, "sources": sources, "mask": mask}
        batches = self.completions(images, keep_rows, temperature, top_k, top_p, seed, guidance, average, **given)
        return joined(batches, len(images), np.shape(images)[1:], self.alphabet.dtype.type)

    def completions(
        self,
        images: np.ndarray,
        keep_rows: int | None,
        temperature: Level,
        top_k: int | None,
        top_p: float | None,
        seed: int,
        guidance: Level,
        average: int,
        **given: Any,
    ) -> Iterator[np.ndarray]:
        """This is `complete`, a batch at a time. Mistakes are refused before the first batch."""
        require((keep_rows is None) != (given.get("mask") is None), "Give either the rows to keep or a mask.")
        require(1 <= average <= MOST_AVERAGED, f"The average is of 1 to {MOST_AVERAGED:,} samples, not {average}.")

        def draw(images: np.ndarray, seed: int, given: dict[str, Any]) -> Iterator[np.ndarray]:
            return self.sample_in_batches(images, keep_rows or 0, temperature, top_k, top_p, seed, guidance, **given)

        singles = draw(images, seed, given)  # which checks the arguments, and draws nothing until it is read
        if average == 1:
            return singles
        self.alphabet.require_pictures("An average")
        if self.classes and given.get("labels") is None:  # or the copies of an image would take the classes in turn
            given["labels"] = self.conditioners["labels"].default(len(images), sampling=True)
        if given.get("mask") is not None:
            given["mask"] = np.broadcast_to(given["mask"], np.shape(images)[:3])
        return means(draw, np.asarray(images), seed, given, average)

    def sample_in_batches(
        self,
        images: np.ndarray,
        keep_rows: int,
        temperature: Level,
        top_k: int | None,
        top_p: float | None,
        seed: int,
        guidance: Level,
        **given: Any,
    ) -> Iterator[np.ndarray]:
        """One sample for each image, below its kept rows or in a `mask`. Mistakes are refused at once."""
        raise NotImplementedError

    def upscaler_for(self, shape: tuple[int, ...]) -> "Sampler":
        """What enlarges images of this shape."""
        return self

    def given(self, examples: Arrays) -> Arrays:
        """These are the conditioners' inputs that belong to some of a data set's examples, by keyword."""
        raise NotImplementedError

    def tied(self, instead: str = "photos") -> str:
        size = f"{self.image_shape[1]} x {self.image_shape[0]}"
        return f"{self.name} is tied to {size} by {self.tie}. pretrained:{instead} takes a picture at its own size."

    def shape_of(self, images: np.ndarray) -> ImageShape:
        """The shape that these images must have."""
        if np.ndim(images) != 4 or (size := np.shape(images)[1:3]) == self.image_shape[:2]:
            return self.image_shape
        require(
            not self.tie,
            f"This run takes uint8 images of shape [N, {str(self.image_shape)[1:-1]}], not {list(np.shape(images))}. "
            f"read_images brings files to any size.\n{self.tied()}",
        )
        require(min(size) >= 1, f"A picture cannot be {size[1]} x {size[0]}.")
        return size[0], size[1], self.image_shape[2]

    def blank(self, count: int, size: Sequence[int] | None = None) -> np.ndarray:
        """These images are to be sampled over, and take no memory."""
        require(0 <= count <= MOST_IMAGES, f"One call samples from 0 to {MOST_IMAGES:,} images, not {count:,}.")
        require_drawable(*(size := size or self.image_shape[:2]))
        return np.broadcast_to(self.alphabet.dtype.type(0), (count, *size, self.image_shape[2]))

    def checked(self, images: np.ndarray, shape: ImageShape | None = None) -> np.ndarray:
        images, shape, codes = np.asarray(images), shape or self.image_shape, self.alphabet.tokens
        require(
            (codes or images.dtype == np.uint8) and images.shape[1:] == shape,
            f"This run takes {'codes' if codes else 'uint8 images'} of shape [N, {str(shape)[1:-1]}], "
            f"not {images.dtype} of shape {list(images.shape)}."
            + " read_images brings files to any size."
            * (not codes),
        )
        is_blank = not any(images.strides) and images.dtype == self.alphabet.dtype and not images.flat[:1].any()
        return images if self.alphabet == USUAL or is_blank else self.alphabet.checked(images, "The array")

    def inputs(self, images: np.ndarray, sampling: bool = False, /, **given: Any) -> Arrays:
        """A user's arrays, checked, become a batch for the model."""
        return self.inputs_at(self.checked(images), sampling, given)

    def inputs_at(self, images: Any, sampling: bool, given: dict[str, Any]) -> Arrays:
        """The same for images of any size, which have been checked."""
        arrays, count = {"images": images}, len(images)
        told = " and ".join(f"the {part.noun}" for part in self.conditioners.values()) or "nothing"
        for keyword in given.keys() - self.conditioners.keys():
            require(given[keyword] is None, f"This run takes no {keyword}: it is conditioned on {told}.")
        for keyword, part in self.conditioners.items():
            own = given.get(keyword)
            array = part.default(count, sampling) if own is None else part.checked(own, count, images.shape[1:])
            arrays |= {} if array is None else {keyword: array}
        return arrays


def means(draw: Callable, images: np.ndarray, seed: int, given: dict[str, Any], count: int) -> Iterator[np.ndarray]:
    """The mean of `count` samples of each image, of which as many are drawn together as memory allows."""
    total, together = np.zeros(images.shape, np.uint32), max(VALUES_AVERAGED_AT_ONCE // max(images.size, 1), 1)
    each = {name for name, value in given.items() if np.shape(value)[:1] == (len(images),)}
    for start in range(0, count, together):
        copies, own_seed = min(together, count - start), np.random.SeedSequence([seed, start]).generate_state(1)[0]
        repeated = given | {name: np.repeat(given[name], copies, 0) for name in each}
        batches = draw(images.repeat(copies, 0), own_seed, repeated)
        drawn = joined(batches, copies * len(images), images.shape[1:], np.uint8)
        total += drawn.reshape(len(images), copies, *images.shape[1:]).sum(1, np.uint32)
    yield ((total + count // 2) // count).astype(np.uint8)


def holes_in(images: np.ndarray, keep_rows: int, mask: Any = None) -> np.ndarray:
    """The pixels to draw, bool [N, H, W]: those of a mask, or else those below the kept rows."""
    count, height, width = shape = images.shape[:3]
    if mask is None:
        require(0 <= keep_rows <= height, f"The rows to keep must be from 0 to {height}, not {keep_rows}.")
        return np.broadcast_to(np.arange(height)[:, None] >= keep_rows, shape)
    mask = np.asarray(mask)
    require(
        mask.dtype == bool and mask.shape in (shape, shape[1:]),
        f"The mask must be bool of shape {[height, width]} or {[count, height, width]}, true where pixels are to be "
        f"drawn, not {mask.dtype} of shape {list(mask.shape)}.",
    )
    return np.broadcast_to(mask.view(np.uint8) > 0, shape)  # Pillow's true is 255, which compiled code may misread


def as_typed(level: Any) -> str:
    """A level as the commands take it, such as 0.9 or 0.9,0.8,0.7."""
    return ",".join(f"{own:g}" for own in np.ravel(level))
