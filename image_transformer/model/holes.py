"""Inpainting: a conditioner that shows each pixel what is known around it, and the holes that it trains on."""

import string
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Key, UInt32
from PIL import Image, ImageDraw, ImageFont

from image_transformer.data.source import ImageShape
from image_transformer.layers.decoding import Tokens
from image_transformer.layers.patterns import StepPositions
from image_transformer.layers.primitives import DropoutKey, Hidden, linear
from image_transformer.messages import require
from image_transformer.model.conditioners import AROUND, Conditioner, Images, at
from image_transformer.model.embeddings import AdaptiveFilter, Guess, differences
from image_transformer.model.orders import Order

SHEET, PANEL = 1024, 128  # the training holes lie on one sheet, with a kind of damage in each panel
DIRECTIONS = [(down, right) for down, right in AROUND.tolist() if down or right]
LATER = [(down, right) for down in range(3) for right in range(-2, 3) if (down, right) > (0, 0)]
DOUBLINGS = 4  # so a ray is 16 pixels long


@cache
def damage() -> np.ndarray:
    """Scratches, text and blocks. They cover about a third of the sheet, since only holes teach the model."""
    random, sheet = np.random.default_rng(0), Image.new("1", (SHEET, SHEET))
    pen = ImageDraw.Draw(sheet)
    for number, corner in enumerate(PANEL * np.indices((SHEET // PANEL,) * 2).reshape(2, -1).T):
        for start in corner + random.integers(PANEL, size=(30, 2)):
            if number % 3 == 0:
                bends = start + (random.normal(0, 12, 2) + random.normal(0, 4, (5, 2))).cumsum(0)
                pen.line(bends.ravel().tolist(), 1, int(random.integers(1, 6)), "curve")
            elif number % 3 == 1:
                word = "".join(random.choice(list(string.ascii_letters + string.digits), 4))
                font, bold = ImageFont.load_default(int(random.integers(12, 32))), int(random.random() < 0.3)
                pen.text(start.tolist(), word, 1, font, "mm", stroke_width=bold)
            else:
                shape = pen.rectangle if random.random() < 0.7 else pen.ellipse
                shape([*start.tolist(), *(start + random.integers(4, 25, 2)).tolist()], 1)
    return np.asarray(sheet.convert("L")) > 0


def with_holes(images: Any, places: UInt32[Array, " batch"]) -> Array:
    """The highest bits of each number give a place on the sheet."""
    top, left = jnp.divmod(places[:, None] >> 12, SHEET)
    rows, columns = (top + np.arange(images.shape[1])) % SHEET, (left + np.arange(images.shape[2])) % SHEET
    holes = jnp.asarray(damage())[rows[:, :, None], columns[:, None]].at[:, 0, 0].set(False)
    return jnp.where(holes[..., None], -1, images.astype(jnp.int16))


def shifted(x: Array, down: int, right: int) -> Array:
    """What lies at an offset from each pixel of [batch, height, width, ...], or -1 outside the image."""
    padding = [(0, 0), (max(-down, 0), max(down, 0)), (max(-right, 0), max(right, 0)), (0, 0)]
    padded = jnp.pad(x, padding, constant_values=-1)
    return padded[:, max(down, 0) :, max(right, 0) :][:, : x.shape[1], : x.shape[2]]


def ray(known: Array, down: int, right: int) -> tuple[Array, Array]:
    """The first known pixel in a direction and the one behind it, each with its distance as a last channel."""
    pair = jnp.concatenate([known, shifted(known, down, right), jnp.ones_like(known[..., :1])], -1)
    pair, last = shifted(pair, down, right), np.arange(pair.shape[-1]) == pair.shape[-1] - 1
    for stride in (2**n for n in range(DOUBLINGS)):
        further = shifted(pair, stride * down, stride * right) + (stride * last).astype(np.int16)
        pair = jnp.where(pair[..., :1] >= 0, pair, further)
    first, second = jnp.split(pair[..., :-1], 2, -1)
    second = jnp.where(first < 0, -1, second)
    return jnp.concatenate([first, pair[..., -1:]], -1), jnp.concatenate([second, pair[..., -1:]], -1)


class Holes(Conditioner, name="mask"):
    """The input is the image with -1 in its holes, so nothing inside one can be seen. Known values cost no bits.

    A pixel is shown the known ones just after it, and the nearest in each of eight directions.
    """

    keyword, command, noun = "known", "complete --mask", "rest of the picture"
    receptive_radius, input_stride, reads_brightness = 2**DOUBLINGS + 1, 1, True

    def __init__(self, config: Any, order: Order, classes: Sequence[str], rngs: nnx.Rngs) -> None:
        self.order, channels, seen = order, order.token_channels, len(LATER) + 2 * len(DIRECTIONS)
        self.project = linear(config, seen * (2 * channels + 1), config.width, rngs)
        self.filter = AdaptiveFilter(config, seen, rngs)
        self.encoded_size = len(order) * seen * (channels + 1)

    @classmethod
    def check(cls, config: Any) -> None:
        fits = not config.part("embedding").subpixels and config.part("distribution").reads_guess
        require(fits, 'model.conditioning = "mask" needs whole pixels and model.distribution = "channel_mixture".')

    def derive(self, images: Any) -> Array:
        """For a score, the top left pixel chooses the holes. It is in none, so they tell nothing of what they hide."""
        seed = (images[:, 0, 0].astype(jnp.uint32) << 8 * jnp.arange(images.shape[3], dtype=jnp.uint32)).sum(1)
        return with_holes(images, (seed + 1) * jnp.uint32(0x9E3779B1))

    def derive_at_random(self, images: Images, key: Key[Array, " batch"]) -> Array:
        return with_holes(images, jax.vmap(lambda own: jax.random.bits(jax.random.fold_in(own, SHEET)))(key))

    def checked(self, given: Any, count: int, image_shape: ImageShape) -> np.ndarray:
        known = super().checked(given, count, image_shape)
        last = self.alphabet.levels - 1
        whole = ((known < 0) == (known[..., :1] == -1)).all() and known.max(initial=0) <= last
        require(whole, f"`known` holds values from 0 to {last}, and -1 in every channel of a hole's pixels.")
        return known

    def encode(self, given: Images, key: DropoutKey) -> tuple[Array, Array]:
        greys = self.alphabet.greys(given)
        near = jnp.concatenate([greys, jnp.ones_like(greys[..., :1])], -1)
        seen = [shifted(near, *offset) for offset in LATER] + [x for way in DIRECTIONS for x in ray(greys, *way)]
        seen_by_token = jnp.stack(seen, 3).reshape(len(given), len(self.order), len(seen), -1)[:, self.order.cells]
        return self.order.to_tokens(given), jnp.moveaxis(seen_by_token, 3, 0)

    def relative(self, encoded: Any, guess: Guess, positions: StepPositions) -> tuple[Array, Float[Array, "..."]]:
        """The levels less the guess, [channels, batch, tokens, seen], and 1 / distance. Both are 0 where unknown."""
        seen = encoded[1] if positions is None else encoded[1][:, :, positions]
        found = seen[0] >= 0
        return (seen[:-1] - jnp.moveaxis(guess, 2, 0)[..., None]) * found, found / jnp.maximum(seen[-1], 1)

    def __call__(self, encoded: Any, tokens: Tokens, guess: Guess, positions: StepPositions) -> Hidden:
        relative, nearness = self.relative(encoded, guess, positions)
        return self.project.of_joined(*differences(jnp.concatenate(list(relative), -1)), 2 * nearness)

    def correction(self, encoded: Any, tokens: Tokens, guess: Guess, positions: StepPositions, hidden: Hidden) -> Guess:
        relative, nearness = self.relative(encoded, guess, positions)
        return self.filter(hidden, relative * nearness)

    def known(self, encoded: Any, positions: StepPositions) -> Array:
        return at(encoded[0], positions)
