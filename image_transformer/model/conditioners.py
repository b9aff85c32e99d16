"""Conditioners: what a model is given besides the earlier pixels, such as the class or how the image was augmented.

Super-resolution and inpainting have files of their own.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import permutations
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int, Integer, Key, Shaped

from image_transformer.data.alphabet import USUAL
from image_transformer.data.source import ImageShape
from image_transformer.layers.decoding import Tokens
from image_transformer.layers.patterns import StepPositions
from image_transformer.layers.primitives import DropoutKey, Hidden
from image_transformer.messages import UserError, counted, require
from image_transformer.model.embeddings import (
    Guess,
    LearnedVectors,
)
from image_transformer.model.orders import Order
from image_transformer.settings import Fraction, Part, nearest

Images = Integer[Array, "batch height width channels"]
ANY = "any"
AROUND = np.indices((3, 3)).reshape(2, -1).T - 1
CHANNEL_ORDERS = np.array(list(permutations(range(3))))  # the first changes nothing


class Conditioner(Part, nnx.Module):
    """A conditioner owns one input: how it is made from an image, how a user's is checked, and what it adds.

    A kind overrides `derive` and `__call__`. Its input has the kind's name as its keyword in the calls of a run.
    """

    command: ClassVar[str] = ""  # such as upscale; without a command of its own, `sample` derives the input
    alphabet = USUAL  # the data's, which the model sets
    guides = False  # whether `null` differs from the input, as classifier-free guidance needs
    memory_length = 0  # how many tokens `memory` gives
    encoded_size = 0  # about how many numbers `encode` gives for an image, which bounds a sampling batch
    # A kind that works in tiles says how far from a pixel it reads, and how many pixels a cell of its input spans.
    receptive_radius = math.inf
    input_stride = 0  # for an input that is no picture

    def __init__(self, config: Any, order: Order, classes: Sequence[str], rngs: nnx.Rngs) -> None: ...

    @property
    def keyword(self) -> str:
        return self.name

    @property
    def noun(self) -> str:
        """What a score says that the model was given."""
        return self.name.replace("_", " ")

    @classmethod
    def cross_attends(cls) -> bool:
        return cls.memory is not Conditioner.memory

    def derive(self, images: Images) -> Array:
        """Training derives each image's input, such as its low-resolution copy, by this."""
        raise NotImplementedError

    def derive_at_random(self, images: Images, key: Key[Array, " batch"]) -> Array:
        """A kind may give a training image another input each time."""
        return self.derive(images)

    def default(self, count: int, sampling: bool) -> np.ndarray | None:
        """The input to use where a user gives none, or None to derive it from the images."""
        return None

    def checked(self, given: Any, count: int, image_shape: ImageShape) -> np.ndarray:
        """A user's input for `count` images, which must be like what `derive` gives."""
        like = jax.eval_shape(self.derive, jax.ShapeDtypeStruct((count, *image_shape), self.alphabet.dtype))
        given = np.asarray(given)
        fits = given.shape[1:] == like.shape[1:] and np.can_cast(given.dtype, like.dtype, "same_kind")
        require(
            fits and given.ndim and np.array_equal(given.astype(like.dtype), given) | (like.dtype.kind == "f"),
            f"This run takes {like.dtype} {self.keyword} of shape [{', '.join(['N', *map(str, like.shape[1:])])}], "
            f"not {given.dtype} of shape {list(given.shape)}.",
        )
        require(len(given) == count, f"Give {counted(count, self.noun)}, not {len(given):,}.")
        require(np.isfinite(given).all(), f"Not every {self.noun} is finite.")
        return given.astype(like.dtype, copy=False)

    def null(self, given: Array) -> Array:
        """Guidance compares the input with this one, which tells the model nothing."""
        return given

    def encode(self, given: Array, key: DropoutKey) -> Any:
        """This is computed once for each image, and handed to `memory` and `__call__`."""
        return given

    def memory(self, encoded: Any) -> Hidden | None:
        """A kind with an encoder gives the tokens that every layer's cross-attention reads."""
        return None

    def __call__(self, encoded: Any, tokens: Tokens, guess: Guess, positions: StepPositions) -> Array | None:
        """What is added to the inputs of the tokens at `positions`, [batch, tokens or 1, width]."""
        raise NotImplementedError

    def correction(
        self, encoded: Any, tokens: Tokens, guess: Guess, positions: StepPositions, hidden: Hidden
    ) -> Guess | None:
        """What is added to the guess, once the transformer has given `hidden`."""
        return None

    def estimate(self, encoded: Any) -> Float[Array, "batch length channels"] | None:
        """A kind may estimate every value. The embedding then sees how far the earlier ones differ from that."""
        return None

    def known(self, encoded: Any, positions: StepPositions) -> Array | None:
        """A kind may give some of the tokens' values outright, with -1 for the others. Those cost no bits."""
        return None

    def loss(self, images: Images) -> Float[Array, " batch"] | None:
        """What training minimises besides the bits."""
        return None


class ClassLabel(Conditioner, name="class"):
    """A learned vector for the label is added to every token. Label dropout trains one more label, "any"."""

    keyword, receptive_radius = "labels", 0
    label_dropout: Fraction = 0.0

    def __init__(self, config: Any, order: Order, classes: Sequence[str], rngs: nnx.Rngs) -> None:
        self.classes, self.guides = tuple(classes), self.label_dropout > 0
        self.names = self.classes + (ANY,) * self.guides  # so label -1, which is none, reads as "any" too
        self.vectors = LearnedVectors(config, len(self.names), rngs)

    def default(self, count: int, sampling: bool) -> np.ndarray:
        require(self.guides or sampling, "This run is class-conditional, so it needs labels.")
        return np.full(count, len(self.classes), np.int32) if self.guides else np.arange(count) % len(self.classes)

    def checked(self, given: Any, count: int, image_shape: ImageShape) -> np.ndarray:
        """There is one label for all the images or one for each. Text is a name before it is a number."""
        given, names = given if isinstance(given, np.ndarray) else np.array(given, object), self.names
        require(given.shape in ((), (1,), (count,)), f"Give one label or {count:,}, not an array of {[*given.shape]}.")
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

    def null(self, given: Array) -> Array:
        return jnp.full_like(given, len(self.classes)) if self.guides else given

    def encode(self, given: Int[Array, " batch"], key: DropoutKey) -> Float[Array, "batch width"]:
        if key is not None and self.guides:
            given = jnp.where(jax.vmap(jax.random.uniform)(key) < self.label_dropout, self.null(given), given)
        return self.vectors(given)

    def __call__(self, encoded: Array, tokens: Tokens, guess: Guess, positions: StepPositions) -> Array:
        return encoded[:, None]


def at(x: Shaped[Array, "batch length ..."], positions: StepPositions) -> Shaped[Array, "batch tokens ..."]:
    return x if positions is None else x[:, positions]


class Augmentation(nnx.Module):
    """Conditioned augmentation (Jun et al. 2020) trains on transformed images, and tells the model how.

    Untouched images get a vector of zeros, so scoring and sampling need not know of this at all.
    """

    def __init__(self, config: Any) -> None:
        self.share, self.mirror_only = config.augmentation, config.mirror_only
        self.table = nnx.Param(jnp.zeros((2 + len(CHANNEL_ORDERS), config.width)))

    def __call__(self, images: Images, key: Key[Array, " batch"]) -> tuple[Images, Float[Array, "batch features"]]:
        images, traits = jax.vmap(partial(transform, share=self.share, mirror_only=self.mirror_only))(images, key)
        return images, traits @ self.table[...]


def transform(image: Array, key: Array, share: float, mirror_only: bool = False) -> tuple[Array, Array]:
    """Perhaps mirror, flip, transpose and recolour one image. The first three make up every quarter turn.

    Also gives which were applied, all false for the image as it was.
    """
    (height, width, channels), (chosen, *draws, colours) = image.shape, jax.random.uniform(key, (5,))
    allowed = np.array([True, not mirror_only, height == width and not mirror_only])
    mirror, flip, transpose = (jnp.array(draws) < 0.5) & (chosen < share) & allowed
    order = jnp.where(
        (chosen < share) & (channels == 3 and not mirror_only), (colours * len(CHANNEL_ORDERS)).astype(int), 0
    )
    image = jnp.where(mirror, image[:, ::-1], image)
    image = jnp.where(flip, image[::-1], image)
    if height == width:
        image = jnp.where(transpose, image.swapaxes(0, 1), image)
    if channels == 3:
        image = image[..., jnp.asarray(CHANNEL_ORDERS)[order]]
    return image, jnp.append(jnp.array([mirror, flip, transpose]), order == np.arange(1, len(CHANNEL_ORDERS)))
