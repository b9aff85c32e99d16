"""Generation orders: which cells of the image are sampled at which step. An order works that out once, as tables."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from image_transformer.data.source import ImageShape
from image_transformer.layers.patterns import Positions
from image_transformer.messages import require
from image_transformer.settings import Count, Part

AnyArray = TypeVar("AnyArray", np.ndarray, jax.Array)
Cells = Int[np.ndarray, " cells"]


class Order(Part):
    """An order turns a grid of cells, each a pixel or a subpixel, into tokens sorted by step.

    A kind overrides `step`, which may read `self.grid`, the numbers of rows and columns. Decoding makes one pass for
    each step, whose tokens go side by side in lanes. Here a token is its position in the sequence, not its value.
    """

    def step(self, row: Cells, column: Cells) -> np.ndarray:
        """Every cell gets a number, all at once. Lower ones come first, and equal ones are sampled together."""
        raise NotImplementedError

    def __init__(self, image_shape: ImageShape, subpixels: bool = False) -> None:
        height, width, channels = self.image_shape = image_shape
        self.grid = (height, width * channels) if subpixels else (height, width)
        self.token_channels = 1 if subpixels else channels

        row, column = np.indices(self.grid).reshape(2, -1)
        step, again = (np.asarray(self.step(row.copy(), column.copy())) for _ in range(2))
        sound = step.shape == row.shape and np.array_equal(step, again)  # NaN equals nothing
        require(sound, f"{type(self).__name__}.step must give a number for each cell, and the same ones every time.")
        # In our orders the context lies above and to the left. In any other it may lie on all sides.
        self.top_down = type(self).step in (Raster.step, Blocks.step)
        step = np.unique(step, return_inverse=True)[1]  # counted from 0, with no gaps

        self.cells = np.argsort(step, kind="stable")  # [tokens]: each token's place in the flattened grid
        self.tokens = np.argsort(self.cells).reshape(self.grid)  # each cell's token
        self.steps = step[self.cells]  # [tokens]
        self.coordinates = np.stack([row, column], 1)[self.cells]  # [tokens, 2]

        lane = np.arange(len(step)) - np.searchsorted(self.steps, self.steps)
        self.passes = np.full((self.steps[-1] + 1, lane.max() + 1), -1)  # [steps, lanes]: the tokens, or -1
        self.passes[self.steps, lane] = np.arange(len(step))

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def steps_per_row(self) -> int:
        return -(-len(self.passes) // self.grid[0])

    def place(self, tokens: Positions) -> tuple[Positions, Positions]:
        """The row and the column of each of these tokens, which are NumPy's or JAX's integers."""
        rows, columns = (jnp if isinstance(tokens, jax.Array) else np).asarray(self.coordinates.T)
        return rows[tokens], columns[tokens]

    def adjacent(self) -> tuple[tuple[int, int], ...]:
        """The offsets of the touching cells that may come earlier: left and above, then perhaps right and below."""
        return ((0, -1), (-1, 0), (0, 1), (1, 0))[: 2 if self.top_down else 4]

    def within(self, radius: int) -> tuple[tuple[int, int], ...]:
        """The offsets within a radius of the cells that may come earlier, the nearest first."""
        square = [(row, column) for row in range(-radius, radius + 1) for column in range(-radius, radius + 1)]
        offsets = [offset for offset in square if offset < (0, 0) or (offset > (0, 0) and not self.top_down)]
        return tuple(sorted(offsets, key=lambda offset: abs(offset[0]) + abs(offset[1])))

    def tokens_at(self, offsets: ArrayLike) -> Int[np.ndarray, "tokens offsets"]:
        """The tokens at these (row, column) offsets from each token, or -1 outside the image."""
        down, right = np.moveaxis(np.array(offsets), -1, 0)
        border = int(np.abs(offsets).max())
        rows, columns = self.coordinates.T[..., None] + border
        return np.pad(self.tokens.astype(np.int32), border, constant_values=-1)[rows + down, columns + right]

    def neighbours(self, offsets: ArrayLike) -> Int[np.ndarray, "tokens offsets"]:
        """Each token's neighbours at these (row, column) offsets, or -1 where one is not yet known."""
        return self.known(self.tokens_at(offsets))

    def previous(self) -> Int[np.ndarray, "tokens 1"]:
        return self.known(np.arange(len(self))[:, None] - 1)

    def known(self, others: Int[np.ndarray, "tokens others"]) -> Int[np.ndarray, "tokens others"]:
        """Tokens of the same step or a later one become -1. An embedding that reads only such tables is causal."""
        return np.where(self.steps[others] < self.steps[:, None], others, -1)

    def token_at(self, row: int, column: int, channel: int = 0) -> int:
        """The token that predicts this value."""
        inside = all(0 <= place < size for place, size in zip((row, column, channel), self.image_shape, strict=True))
        require(inside, f"Row {row}, column {column}, channel {channel} lies outside an image of {self.image_shape}.")
        return int(self.tokens[row, (column * self.image_shape[2] + channel) // self.token_channels])

    def on_image(self, values: np.ndarray) -> np.ndarray:
        """A number for each token, [..., tokens], as [..., height, width, cells in a pixel]."""
        return values[..., self.tokens].reshape(*values.shape[:-1], *self.image_shape[:2], -1)

    def ranks(self) -> Int[np.ndarray, "height width channels"]:
        """A value's distribution depends only on values of lower rank."""
        return self.to_images(self.steps[None, :, None] * self.token_channels + np.arange(self.token_channels))[0]

    def to_tokens(self, images: AnyArray) -> AnyArray:
        """Images, [batch, height, width, channels], become [batch, tokens, token_channels]."""
        return images.reshape(len(images), -1, self.token_channels)[:, self.cells]

    def to_images(self, tokens: AnyArray) -> AnyArray:
        """The reverse of `to_tokens`. Further axes, such as a distribution's, stay at the end."""
        return tokens[:, self.tokens.ravel()].reshape(len(tokens), *self.image_shape, *tokens.shape[3:])


class Raster(Order, name="raster"):
    """Raster scan goes row by row, one cell a step."""

    def step(self, row: Cells, column: Cells) -> Cells:
        return column + self.steps_per_row * row

    @property
    def steps_per_row(self) -> int:
        return self.grid[1]


class Wavefront(Raster, name="wavefront"):
    """A wavefront samples a diagonal at each step. It leans just enough for the whole neighbourhood to come earlier."""

    radius: Count = 2

    @property
    def steps_per_row(self) -> int:
        return min(self.radius + 1, self.grid[1])

    @classmethod
    def check(cls, config: Any) -> None:
        require(
            not config.part("embedding").reads_previous,
            "In wavefront order the previous token is sampled in the same step, so model.embedding = "
            f'"{config.embedding}" would read the future. Set model.order = "raster".',
        )


class Blocks(Order, name="blocks"):
    """The paper's 2D order takes blocks in raster order, and the cells of each in raster order."""

    block_height: Count = 8
    block_width: Count = 32

    def step(self, row: Cells, column: Cells) -> Cells:
        return np.lexsort((column, row, column // self.block_width, row // self.block_height)).argsort()
