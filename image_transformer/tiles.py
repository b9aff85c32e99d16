"""Pictures of any size, through one compiled model of a fixed size.

In a local model a value depends only on what lies within its receptive field. Tiles overlap by that much, and
lie wholly inside the picture, so their bits and their samples are exactly those of one whole pass.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain, product
from typing import Any, NamedTuple

import jax
import numpy as np

from image_transformer import devices
from image_transformer.messages import progress, require
from image_transformer.model.image_model import ImageModel
from image_transformer.model.sampling import sample_images
from image_transformer.training.batches import Arrays, in_batches, power_of_two
from image_transformer.training.weights import Weights, abstract_model, on_devices

MOST_DRAWN_PIXELS = 500_000_000
PIXELS_AT_ONCE = 2**23  # of smaller pictures that share their batches
SCORING_SIDE, STRIP_ROWS = 192, 64
TILES_ON_AN_ACCELERATOR = 32  # a CPU core takes one at a time
LESS_MEMORY = "Free the device of other work, or set JAX_PLATFORMS=cpu."


def require_drawable(height: int, width: int) -> None:
    require(min(height, width) >= 1, f"A picture cannot be {width} x {height}.")
    within = height * width <= MOST_DRAWN_PIXELS
    require(within, f"A picture of {width:,} x {height:,} is over the limit of {MOST_DRAWN_PIXELS:,} pixels.")


def sees_no_lower_row(config: Any) -> bool:
    kinds = config.order in ("raster", "wavefront") and config.embedding == "neighbourhood"
    windows = config.attention in ("window_above", "window_2d") and not 0 < config.full_attention_every <= config.layers
    return kinds and windows


def is_local(config: Any) -> bool:
    """Whether the layers read only nearby pixels."""
    return sees_no_lower_row(config) and config.attention == "window_2d"


def tie_to_one_size(model: ImageModel) -> str:
    """What keeps the model from working in tiles, if anything."""
    config, parts = model.config, model.conditioners.values()
    ties = {
        f"its {config.positions} positions": config.positions != "none",
        "its attention, order or embedding": not is_local(config),
        "its conditioning": any(part.receptive_radius == math.inf for part in parts),
        "its raster order": config.order == "raster" and any(part.input_stride > 1 for part in parts),
        "its own model class": type(model) is not ImageModel,
    }
    return next((tie for tie, holds in ties.items() if holds), "")


class Tile(NamedTuple):
    image: int
    top: int
    left: int
    rows: slice  # of the picture, that hold all which this tile is to give
    columns: slice

    def own(self, values: np.ndarray) -> np.ndarray:
        """That part of an array of the tile's size."""
        rows, columns = self.rows, self.columns
        return values[
            rows.start - self.top : rows.stop - self.top, columns.start - self.left : columns.stop - self.left
        ]


class Tiles:
    def __init__(self, model: ImageModel, weights: Weights) -> None:
        config: Any = model.config
        self.config, self.weights, self.channels = config, weights, model.order.image_shape[2]
        self.classes = getattr(model.conditioners.get("labels"), "classes", ())
        self.strides = {"images": 1} | {name: part.input_stride for name, part in model.conditioners.items()}
        self.stride = math.lcm(*filter(None, self.strides.values()))
        self.program = cache(self.program)  # type: ignore[method-assign]

        # Each layer reads its window, and each token shift one more pixel above and to the left.
        window: Any = model.layout.patterns[0]
        rows, columns, shifts = window.window_rows, window.window_columns, config.token_shift * (1 + config.macaron)
        below = max((part.receptive_radius for part in model.conditioners.values()), default=0)
        reaches = config.layers * np.array([rows + shifts, columns + shifts, columns]) + max(config.radius, below)
        self.up, self.left, self.right, self.down = map(self.rounded, (*reaches, below))
        self.slant = config.radius + 1
        self.warm_up = config.layers * (columns + self.slant * (rows + shifts))  # the same reach, in passes

    def rounded(self, length: float) -> int:
        """A tile holds whole cells of every input, such as a low-resolution image's pixels."""
        return math.ceil(length / self.stride) * self.stride

    def padded(self, images: np.ndarray) -> np.ndarray:
        """The last row and column of [N, H, W, ...] are repeated up to whole cells."""
        more = [(0, self.rounded(side) - side) for side in images.shape[1:3]]
        return np.pad(images, [(0, 0), *more, (0, 0)][: images.ndim], "edge") if np.any(more) else images

    def program(self, sampling: bool, height: int, width: int) -> Callable[..., jax.Array]:
        # Both orders give one distribution. Raster order has its keys side by side, and a wavefront fewer passes.
        order = "wavefront" if sampling or self.stride > 1 else "raster"
        config, shape = self.config.replace(order=order), (height, width, self.channels)
        graph, _ = abstract_model(lambda rngs: ImageModel(config, shape, rngs, self.classes))
        function: Any = partial(sample_images, warm_up=self.warm_up) if sampling else ImageModel.bits
        return partial(on_devices(graph, function), self.weights)

    def cropped(self, arrays: Arrays, tiles: list[Tile], height: int, width: int) -> Arrays:
        def crop(array: np.ndarray, stride: int, tile: Tile) -> np.ndarray:
            if not stride:
                return array[tile.image]
            return array[tile.image, tile.top // stride :, tile.left // stride :][: height // stride, : width // stride]

        return {name: np.stack([crop(arrays[name], by, tile) for tile in tiles]) for name, by in self.strides.items()}

    def side_for(self, length: int, margins: int) -> int:
        """Sides come from a short list, so that pictures of mixed sizes share their compiled programs."""
        sides = [self.rounded(max(SCORING_SIDE, power_of_two(3 * margins)) >> halvings) for halvings in range(4)]
        return next((side for side in sides if 1.5 * margins <= side <= length), length)

    @devices.if_memory_runs_out(LESS_MEMORY)
    def bits(self, arrays: Arrays) -> np.ndarray:
        (count, height, width, _), bits = arrays["images"].shape, np.empty(arrays["images"].shape, np.float32)
        size = self.side_for(height, self.up + self.down), self.side_for(width, self.left + self.right)
        grid = product(
            range(count), cuts(height, size[0], self.up, self.down), cuts(width, size[1], self.left, self.right)
        )
        tiles = [Tile(image, top, left, rows, columns) for image, (top, rows), (left, columns) in grid]

        def read(numbers: np.ndarray) -> Arrays:
            return self.cropped(arrays, [tiles[number] for number in numbers], *size)

        batches = in_batches(self.program(False, *size), read, len(tiles), tiles_at_once())
        for tile, own in zip(tiles, chain.from_iterable(batches), strict=True):
            bits[tile.image, tile.rows, tile.columns] = tile.own(own)
        return bits

    @devices.if_memory_runs_out(LESS_MEMORY)
    def sample(self, arrays: Arrays, *settings: Any) -> np.ndarray:
        """The images with their "holes" drawn. The settings are those of `sample_images`.

        A strip of rows is drawn from left to right, in cells that lean as the wavefront does. It follows the strip
        above at a distance, so the cells of several strips can be drawn together.
        """
        arrays = arrays | {"images": arrays["images"].copy()}
        (count, height, width), rows = arrays["holes"].shape, self.rounded(STRIP_ROWS)
        spare = self.left + self.right + self.slant * rows + self.stride
        size = min(self.up + rows + self.down, height), min(self.rounded(power_of_two(2 * spare)), width)
        length = size[1] - spare if size[1] < width else width + self.slant * rows  # of a cell, in passes
        lag = 1 + (size[1] < width) * math.ceil((self.right + self.slant * rows) / length)

        waves: dict[int, list[tuple[Tile, int]]] = defaultdict(list)
        for image, first_row, start in product(range(count), range(0, height, rows), range(0, width + spare, length)):
            first = max(start - self.slant * (rows - 1), 0)
            top = np.clip(first_row - self.up, 0, height - size[0])
            left = np.clip(first // self.stride * self.stride - self.left, 0, width - size[1])
            box = slice(first_row, min(first_row + rows, height)), slice(min(first, width), min(start + length, width))
            waves[start // length + lag * (first_row // rows)].append((Tile(image, top, left, *box), start))

        def holes_of(tile: Tile, start: int) -> np.ndarray:
            row, column = np.ogrid[tile.rows, tile.columns]
            step, holes = column + self.slant * (row - tile.rows.start) - start, np.zeros(size, bool)
            tile.own(holes)[:] = arrays["holes"][tile.image, tile.rows, tile.columns] & (step >= 0) & (step < length)
            return holes

        def read(cells: list[tuple[Tile, np.ndarray]], numbers: np.ndarray) -> Arrays:
            tiles, holes = zip(*(cells[min(number, len(cells) - 1)] for number in numbers), strict=True)
            # Each cell has noise of its own, whatever else is drawn with it.
            places = ([arrays["numbers"][tile.image], tile.rows.start, tile.columns.start] for tile in tiles)
            noises = np.concatenate([np.random.SeedSequence(place).generate_state(1) for place in places])
            return self.cropped(arrays, list(tiles), *size) | {"holes": np.stack(holes), "numbers": noises}

        program = self.program(True, *size)
        batch = devices.divisible(min(tiles_at_once(), power_of_two(max(map(len, waves.values())))))
        with progress("Drawing", int(np.count_nonzero(arrays["holes"])), "pixel") as bar:
            for _, wave in sorted(waves.items()):
                cells = [(tile, holes) for tile, start in wave if (holes := holes_of(tile, start)).any()]
                whole = len(cells) + -len(cells) % batch  # a smaller batch would be compiled anew
                batches = in_batches(lambda own: program(own, *settings), partial(read, cells), whole, batch)
                for (tile, holes), drawn in zip(cells, chain.from_iterable(batches), strict=False):
                    picture = arrays["images"][tile.image, tile.rows, tile.columns]
                    np.copyto(picture, tile.own(drawn), where=tile.own(holes)[..., None])
                    bar.update(np.count_nonzero(holes))
        return arrays["images"]


def tiles_at_once() -> int:
    return jax.device_count() * (1 if devices.platform() == "cpu" else TILES_ON_AN_ACCELERATOR)


def cuts(length: int, side: int, before: int, after: int) -> Iterator[tuple[int, slice]]:
    """Along one axis: where each tile starts, and the stretch that it gives. An edge needs no margin."""
    done = 0
    while done < length:
        start = min(max(done - before, 0), length - side)
        end = length if start + side == length else start + side - after
        yield start, slice(done, end)
        done = end
