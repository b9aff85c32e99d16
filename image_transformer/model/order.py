"""Which cells of the image are drawn at which step. Geometry ends here, as tables of integers."""

from typing import TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from image_transformer.config import ImageShape, ModelConfig
from image_transformer.errors import require

AnyArray = TypeVar("AnyArray", np.ndarray, jax.Array)
LEFT_AND_ABOVE = ((0, -1), (-1, 0))


class Order:
    """The image as a grid of cells, each a pixel or a subpixel, and those cells as tokens sorted by step."""

    def __init__(self, config: ModelConfig, image_shape: ImageShape) -> None:
        height, width, channels = self.image_shape = image_shape
        self.grid = (height, width * channels) if config.subpixels else (height, width)
        self.token_channels = 1 if config.subpixels else channels

        # A wavefront leans just enough for the whole neighbourhood to come earlier; raster is the limit.
        columns = self.grid[1]
        self.steps_per_row = min(config.radius + 1, columns) if config.order == "wavefront" else columns
        row, column = np.indices(self.grid).reshape(2, -1)
        step = column + self.steps_per_row * row
        if config.order == "blocks":  # blocks in raster order, and the cells of each in raster order
            step = np.lexsort((step, column // config.block_width, row // config.block_height)).argsort()

        self.cells = np.argsort(step, kind="stable")  # [tokens]: each token's place in the flattened grid
        self.tokens = np.argsort(self.cells).reshape(self.grid)  # each cell's token
        self.steps = step[self.cells]  # [tokens]
        self.coordinates = np.stack([row, column], 1)[self.cells]  # [tokens, 2]

        lane = np.arange(len(step)) - np.searchsorted(self.steps, self.steps)
        self.passes = np.full((self.steps[-1] + 1, lane.max() + 1), -1)  # [steps, lanes]: the tokens, or -1
        self.passes[self.steps, lane] = np.arange(len(step))

    def __len__(self) -> int:
        return len(self.cells)

    def neighbours(self, offsets: ArrayLike) -> np.ndarray:
        """Each token's neighbours at these (row, column) offsets, [tokens, offsets]; -1 if not yet known."""
        places = self.coordinates[:, None] + np.array(offsets)
        inside = ((places >= 0) & (places < self.grid)).all(-1)
        row, column = np.moveaxis(places * inside[..., None], -1, 0)
        return self.known(np.where(inside, self.tokens[row, column], -1))

    def previous(self) -> np.ndarray:
        """The token before each token, [tokens, 1]; -1 if not yet known."""
        return self.known(np.arange(len(self))[:, None] - 1)

    def known(self, others: np.ndarray) -> np.ndarray:
        # Embeddings read values only through tables that pass here, which makes every model causal.
        return np.where(self.steps[others] < self.steps[:, None], others, -1)

    def token_at(self, row: int, column: int, channel: int = 0) -> int:
        """The token that predicts this value."""
        inside = all(0 <= place < size for place, size in zip((row, column, channel), self.image_shape, strict=True))
        require(inside, f"Row {row}, column {column}, channel {channel} lies outside an image of {self.image_shape}.")
        return int(self.tokens[row, (column * self.image_shape[2] + channel) // self.token_channels])

    def on_image(self, values: np.ndarray) -> np.ndarray:
        """A number for each token, [..., tokens], as [..., height, width, cells in a pixel]."""
        return values[..., self.tokens].reshape(*values.shape[:-1], *self.image_shape[:2], -1)

    def ranks(self) -> np.ndarray:
        """[height, width, channels]: a value's distribution depends only on values of lower rank."""
        return self.to_images(self.steps[None, :, None] * self.token_channels + np.arange(self.token_channels))[0]

    def to_tokens(self, images: AnyArray) -> AnyArray:
        """[batch, height, width, channels] as [batch, tokens, token_channels]."""
        return images.reshape(len(images), -1, self.token_channels)[:, self.cells]

    def to_images(self, tokens: AnyArray) -> AnyArray:
        """The reverse of `to_tokens`. Further axes, such as a distribution's, stay at the end."""
        return tokens[:, self.tokens.ravel()].reshape(len(tokens), *self.image_shape, *tokens.shape[3:])
