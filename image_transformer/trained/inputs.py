"""Checks of the arrays and labels that users pass to a run."""

from collections.abc import Sequence

import numpy as np

from image_transformer.config import ImageShape
from image_transformer.config_file import nearest
from image_transformer.errors import UserError, require

Labels = int | str | Sequence[int | str] | np.ndarray
ANY = "any"
MOST_IMAGES = 10**7  # in one call


def require_count(count: int) -> None:
    require(0 <= count <= MOST_IMAGES, f"One call draws from 0 to {MOST_IMAGES:,} images, not {count:,}.")


def checked_images(images: np.ndarray, shape: ImageShape, noun: str = "images") -> np.ndarray:
    images = np.asarray(images)
    require(
        images.dtype == np.uint8 and images.shape[1:] == shape,
        f"This run takes uint8 {noun} of shape [N, {str(shape)[1:-1]}], "
        f"not {images.dtype} of shape {list(images.shape)}. read_images brings files to any size.",
    )
    return images


def label_numbers(labels: Labels, names: Sequence[str], count: int) -> np.ndarray:
    """[count] places among the names, from one label for all or one each. Text is a name before it is a number."""
    given = labels if isinstance(labels, np.ndarray) else np.array(labels, object)
    require(given.shape in ((), (1,), (count,)), f"Give one label or {count:,}, not an array of {list(given.shape)}.")
    places = {name: number for number, name in reversed(list(enumerate(names)))}

    def number(label: object) -> int:
        if isinstance(label, str) and label in places:
            return places[label]
        if str(label).isdecimal() and int(str(label)) < len(names):
            return int(str(label))
        raise UserError(
            f"The model has no class {label!r}. Use a number from 0 to {len(names) - 1}, "
            f"or a name such as {nearest(label, names)!r}."
        )

    if given.dtype.kind in "iu" and ((given >= 0) & (given < len(names))).all():  # there may be millions
        return np.broadcast_to(given.astype(np.int32), count)
    return np.broadcast_to(np.array([number(label) for label in given.ravel().tolist()], np.int32), count)
