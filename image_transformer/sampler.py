"""The calls that sample, which a run and a cascade of runs share."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from image_transformer.data.source import ImageShape
from image_transformer.messages import require
from image_transformer.training.batches import Arrays, joined

MOST_IMAGES = 10**7  # in one call
Labels = int | str | Sequence[int | str] | np.ndarray | None
Sources = np.ndarray | None
# A temperature or a guidance: None for the run's own, and for a cascade one for all the stages or one for each.
Level = float | Sequence[float] | None


class Sampler:
    """Images are uint8 arrays of [N, H, W, C], and each conditioner takes its input by a keyword.

    `labels` is one class's name or number for all the images, or one for each. `sources` are the low-resolution images;
    where there are whole images, it can shrink those.
    """

    name: str
    image_shape: ImageShape
    conditioners: dict[str, Any]
    upscaling_temperature: float | None = None

    @property
    def classes(self) -> tuple[str, ...]:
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
        """The model samples images, uint8 [count, H, W, C]. Temperature 0 is greedy.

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
        **given: Any,
    ) -> np.ndarray:
        """Super-resolution samples one image, uint8 [N, H, W, C], for each low-resolution one."""
        temperature = self.upscaling_temperature if temperature is None else temperature
        upscaler = self.upscaler_for(np.shape(sources)[1:])
        return upscaler.sample(len(sources), temperature, top_k, top_p, seed, sources=sources, **given)

    def complete(
        self,
        images: np.ndarray,
        keep_rows: int,
        temperature: Level = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        labels: Labels = None,
        sources: Sources = None,
        guidance: Level = None,
        **given: Any,
    ) -> np.ndarray:
        """Completion keeps each image's top rows and samples the rest. Repeat an image to get several."""
        given |= {"labels": labels, "sources": sources}
        batches = self.sample_in_batches(images, keep_rows, temperature, top_k, top_p, seed, guidance, **given)
        return joined(batches, len(images), self.image_shape, np.uint8)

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
        """This is `complete` for more images than memory holds. Mistakes are refused before the first batch."""
        raise NotImplementedError

    def upscaler_for(self, shape: tuple[int, ...]) -> "Sampler":
        """What enlarges images of this shape."""
        return self

    def given(self, examples: Arrays) -> Arrays:
        """These are the conditioners' inputs that belong to some of a data set's examples, by keyword."""
        raise NotImplementedError

    def blank(self, count: int) -> np.ndarray:
        """These images are to be sampled over, and take no memory."""
        require(0 <= count <= MOST_IMAGES, f"One call samples from 0 to {MOST_IMAGES:,} images, not {count:,}.")
        return np.broadcast_to(np.uint8(0), (count, *self.image_shape))

    def inputs(self, images: np.ndarray, sampling: bool = False, /, **given: Any) -> Arrays:
        """A user's arrays, checked, become a batch for the model."""
        arrays, count = {"images": checked_images(images, self.image_shape)}, len(images)
        told = " and ".join(f"the {part.noun}" for part in self.conditioners.values()) or "nothing"
        for keyword in given.keys() - self.conditioners.keys():
            require(given[keyword] is None, f"This run takes no {keyword}: it is conditioned on {told}.")
        for keyword, part in self.conditioners.items():
            own = given.get(keyword)
            array = part.default(count, sampling) if own is None else part.checked(own, count, self.image_shape)
            arrays |= {} if array is None else {keyword: array}
        return arrays


def as_typed(level: Any) -> str:
    """A level as the commands take it, such as 0.9 or 0.9,0.8,0.7."""
    return ",".join(f"{own:g}" for own in np.ravel(level))


def checked_images(images: np.ndarray, shape: ImageShape) -> np.ndarray:
    images = np.asarray(images)
    require(
        images.dtype == np.uint8 and images.shape[1:] == shape,
        f"This run takes uint8 images of shape [N, {str(shape)[1:-1]}], "
        f"not {images.dtype} of shape {list(images.shape)}. read_images brings files to any size.",
    )
    return images
