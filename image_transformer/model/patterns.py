"""Attention patterns on an image: which earlier tokens each token attends to."""

from functools import cached_property
from typing import Annotated, Any

import numpy as np
from jaxtyping import Int

from image_transformer.layers.patterns import Blocks1D, Positions, Window
from image_transformer.messages import require
from image_transformer.model.orders import Blocks, Order
from image_transformer.settings import Count, Part, Range


class AttentionPattern(Part):
    """A pattern is a mask over positions in the order. A kind overrides `visible`, and perhaps `lookback`."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Masks are cached by pattern, and two with equal settings may still differ in their orders."""
        super().__init_subclass__(**options)
        cls.__eq__, cls.__hash__ = object.__eq__, object.__hash__  # type: ignore[method-assign]

    def __init__(self, order: Order) -> None:
        self.order = order

    def visible(self, query: Positions, key: Positions) -> Positions:
        """Whether the query attends to the key. It must see itself, and no later key."""
        raise NotImplementedError

    @cached_property
    def lookback(self) -> int:
        """The farthest that any key lies before its query. The shorter it is, the smaller the KV cache."""
        return len(self.order) - 1

    @cached_property
    def tile(self) -> int:
        """How many queries the blocked kernel takes together."""
        return 16


class Full(Window, AttentionPattern, name="full"):
    """A token attends to all earlier ones."""

    def __init__(self, order: Order) -> None:
        self.order = order
        super().__init__(len(order))


class RowWindow(Window, AttentionPattern, name="window"):
    """A sliding window holds the last few rows' worth of steps, which in our orders reach that many rows up."""

    window_rows: Count = 1

    def __init__(self, order: Order) -> None:
        self.order, steps = order, self.window_rows * order.steps_per_row + 1
        super().__init__(min(steps * order.passes.shape[1], len(order)))

    @classmethod
    def check(cls, config: Any) -> None:
        require(
            not issubclass(config.part("order"), Blocks),
            'A window of rows is not one stretch of model.order = "blocks". Set model.attention = "blocks_2d".',
        )


class WindowAbove(RowWindow, name="window_above"):
    """The same window without the lower rows that a wavefront has begun, so that completion below a row is exact."""

    def visible(self, query: Positions, key: Positions) -> Positions:
        within = super().visible(query, key)
        return within & (self.order.place(key)[0] <= self.order.place(query)[0]) if self.order.top_down else within


class Window2D(AttentionPattern, name="window_2d"):
    """A window that is local in both directions, and the same at every size. It holds no lower row.

    It widens to the right by two columns for each row up, which any wavefront has already drawn. So raster and
    wavefront order give one distribution, and completion below a row is an exact conditional sample.
    """

    window_rows: Count = 1

    def __init__(self, order: Order) -> None:
        self.order, self.per_pixel = order, order.image_shape[2] // order.token_channels
        self.window_columns = (self.window_rows + 1) * self.per_pixel

    def holds(self, down: Positions, right: Positions) -> Positions:
        near = (abs(down) <= self.window_rows) & (abs(right) <= self.window_columns)
        return near & (down <= 0) & (right <= -2 * self.per_pixel * down) if self.order.top_down else near

    def visible(self, query: Positions, key: Positions) -> Positions:
        (row, column), (key_row, key_column) = self.order.place(query), self.order.place(key)
        return (key <= query) & self.holds(key_row - row, key_column - column)

    @cached_property
    def listed_keys(self) -> Int[np.ndarray, "tokens keys"] | None:
        if type(self).visible is not Window2D.visible:  # a subclass's own mask must not take this short cut
            return None
        reach = np.minimum((self.window_rows, self.window_columns), np.array(self.order.grid) - 1)
        offsets = np.indices(2 * reach + 1).reshape(2, -1).T - reach
        keys = self.order.tokens_at(offsets[self.holds(*offsets.T)])
        return np.where(keys <= np.arange(len(keys))[:, None], keys, -1)

    @cached_property
    def lookback(self) -> int:
        if (keys := self.listed_keys) is None:
            return len(self.order) - 1
        return int((np.arange(len(keys))[:, None] - keys)[keys >= 0].max())


class Local1D(Blocks1D, AttentionPattern, name="blocks_1d"):
    """The paper's 1D local attention."""

    block_length: Count = 256

    def __init__(self, order: Order) -> None:
        self.order = order
        super().__init__(self.block_length)


class Local2D(AttentionPattern, name="blocks_2d"):
    """The paper's 2D local attention: a query sees earlier cells of its block, and of a flange above and beside it."""

    block_height: Count = 8
    block_width: Count = 32
    flange_height: Annotated[int, Range(0)] = 8
    flange_width: Annotated[int, Range(0)] = 16

    def __init__(self, order: Order) -> None:
        self.order, block = order, (self.block_height, self.block_width)
        top_left = np.maximum(order.coordinates // block * block - (self.flange_height, self.flange_width), 0)
        self.lookback = int((np.arange(len(order)) - order.tokens[*top_left.T]).max())
        self.tile = int(np.minimum(block, order.grid).prod())

    def visible(self, query: Positions, key: Positions) -> Positions:
        (row, column), (key_row, key_column) = self.order.place(query), self.order.place(key)
        top, left = row - row % self.block_height, column - column % self.block_width
        beside = (key_column >= left - self.flange_width) & (key_column < left + self.block_width + self.flange_width)
        return (key <= query) & (key_row >= top - self.flange_height) & beside

    @classmethod
    def check(cls, config: Any) -> None:
        require(
            issubclass(config.part("order"), Blocks),
            'model.attention = "blocks_2d" takes a block at a time, so it needs model.order = "blocks".',
        )
