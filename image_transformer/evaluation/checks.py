"""Whether a likelihood is honest: by the properties of the model, and by compressing images to its claim."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.experimental import io_callback

from image_transformer import devices
from image_transformer.cascade import Cascade
from image_transformer.config import CascadeConfig, Config
from image_transformer.data.source import DataConfig, ImageShape, image_shape_of
from image_transformer.layers.decoding import decode
from image_transformer.messages import counted, progress, require
from image_transformer.model.image_model import Batch, ImageModel, ModelConfig
from image_transformer.model.sampling import ImageDecoder
from image_transformer.pictures import file_bits_per_dim
from image_transformer.run import Run
from image_transformer.training.batches import Arrays
from image_transformer.training.weights import abstract_model, with_weights

MOST_VALUES = 2**18  # of the images that test causality, which is enough for every rank of an 8 x 8 image
TOLERANCE = 5e-3  # a sharp mixture magnifies float32's rounding to a fifth of this


class Checked(NamedTuple):
    """These are the largest errors that were found, in nats. They are relative for log-probabilities below -1."""

    normalisation: float  # of the logarithm of a distribution's sum
    likelihood: float  # of a value's bits, against its entry in its distribution
    decoding: float  # of a distribution with the KV cache, against the forward pass


def check(model: Config | Run | ImageModel, image_shape: ImageShape | None = None, seed: int = 0) -> Checked:
    """Check that a model is causal, that its distributions sum to one, and that cached decoding gives the same ones.

    A run or a model is checked with its own weights. A config gets random ones, none of them zero, at `image_shape`
    or else at its data's size, 32 x 32 unless set. A failure raises UserError, which says what is wrong and where.
    """
    require(not isinstance(model, Cascade | CascadeConfig), "Check the stages of a cascade one at a time.")
    random = np.random.default_rng(seed)
    run = in_float32(model, image_shape, random)
    levels, dtype = run.alphabet.levels, run.alphabet.dtype
    image, ranks = random.integers(0, levels, (1, *run.image_shape), dtype), run.order
    given = run.given({"images": image, "labels": np.zeros(1, np.int32)})
    log_probs = run.log_probs(image, **given)

    def largest(errors: np.ndarray, tolerance: float, fault: str) -> float:
        row, column, channel = np.unravel_index(errors.argmax(), errors.shape)[1:4]  # NaN counts as the largest
        where = f"by {errors.max():.2g} nats at row {row}, column {column}, channel {channel}"
        require(errors.max() <= tolerance, f"The model {fault}: {where}.")
        return float(errors.max())

    normalisation = largest(np.abs(jax.nn.logsumexp(log_probs, -1)), 1e-4, "has an output that does not sum to one")

    # Each image is changed from one rank on. Only later distributions may move, and they must not move by a bit.
    cuts = random.permutation(np.unique(ranks))[
        : max(MOST_VALUES * 256 // max(levels, 256) // ranks.size, 8 if levels <= 256 else 2), None, None, None
    ]
    same = image.repeat(len(cuts), 0)
    changed = np.where(ranks < cuts, same, (same + random.integers(1, levels, same.shape)) % levels).astype(dtype)
    repeated = {keyword: array.repeat(len(cuts), 0) for keyword, array in given.items()}
    moved = difference(run.log_probs(changed, **repeated), run.log_probs(same, **repeated)).max(-1)
    largest(moved * (ranks <= cuts), 0, "is not causal. A value moves its own distribution or an earlier one")

    own = np.take_along_axis(log_probs, image[..., None], -1)[..., 0]
    claimed = -np.log(2) * run.bits(image, **given)
    likelihood = largest(difference(claimed, own), TOLERANCE, "has a log_likelihood that differs from its log_probs")
    decoded = np.asarray(run.on_one_device(decoded_log_probs)({"images": image, **given}))
    decoding = largest(difference(decoded, log_probs), TOLERANCE, "decodes with its KV cache unlike its forward pass")
    losses = run.on_one_device(type(run.model).loss_and_metrics)({"images": image, **given})
    require(np.isfinite(losses["loss"]).all(), "The model's loss is not finite.")
    return Checked(normalisation, likelihood, decoding)


def in_float32(model: Config | Run | ImageModel, shape: ImageShape | None, random: np.random.Generator) -> Run:
    """The model as a run whose rounding is fine enough for the checks."""
    devices.use_cores()
    run = Run(model, Config(data_of(model.config), model.config)) if isinstance(model, ImageModel) else model
    if isinstance(run, Run):
        config, kind, shape, classes = run.config, type(run.model), run.image_shape, run.classes
    else:
        config, kind, shape, classes = run, ImageModel, shape or image_shape_of(run.data), ("a", "b")
    graph, shapes = abstract_model(lambda rngs: kind(config.model.replace(precision="float32"), shape, rngs, classes))

    def noise(like: Array) -> Array:
        return jnp.asarray(random.normal(0, config.model.width**-0.5, like.shape), like.dtype)

    return Run(nnx.merge(graph, run.weights if isinstance(run, Run) else jax.tree.map(noise, shapes)), config)


def data_of(model: ModelConfig) -> DataConfig:
    return DataConfig(**asdict(model.alphabet), fit="patches" if model.of_patches else "resize")


def difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = first.clip(-1e4), second.clip(-1e4)  # a value may be impossible under both
    return np.abs(first - second) / np.abs(second).clip(1)


def decoded_log_probs(model: ImageModel, batch: Batch) -> Array:
    """The distributions that the decoding loop has, when it is made to choose the images' own values."""
    tokens = model.order.to_tokens(batch["images"]).astype(jnp.int32)

    def keep(seen: Array, log_probs: Array, positions: Array, channel: int) -> tuple[Array, Array]:
        return seen.at[:, positions, channel].set(log_probs), tokens[:, positions, channel]

    # Unused lanes land in the spare row.
    seen = jnp.zeros((len(tokens), tokens.shape[1] + 1, tokens.shape[2], model.config.alphabet.levels))
    return model.order.to_images(decode(ImageDecoder(model, batch), len(tokens), keep, seen)[0][:, :-1])


CODER_BITS = 24  # the coder's probabilities have this many, so it never spends more on a value
SLACK_PER_VALUE, SLACK = 0.002, 64  # bits, for rounded probabilities and for the end of the stream

# (probabilities [values, levels], where those values are in [images, tokens, channels]) -> the values
Coder = Callable[[np.ndarray, tuple], np.ndarray]


@dataclass(frozen=True)
class Proof:
    proved_images: int
    claimed_bits_per_dim: float
    coded_bits_per_dim: float
    png_bits_per_dim: float | None  # codes are no pictures
    webp_bits_per_dim: float | None
    round_trip: bool
    proof_holds: bool

    def __str__(self) -> str:
        text = f"Coding {counted(self.proved_images, 'image')} takes {self.coded_bits_per_dim:.4f} bits/dim, against a "
        text += f"claim of {self.claimed_bits_per_dim:.4f}, and decoding {'is exact' if self.round_trip else 'fails'}."
        if self.png_bits_per_dim is None:
            return text
        files = f"PNG takes {self.png_bits_per_dim:.4f} and lossless WebP {self.webp_bits_per_dim:.4f}"
        return f"{text}\n{files}, headers included."


def prove(run: Run | Cascade, images: np.ndarray, **given: Any) -> Proof:
    """The model drives a range coder, and the images must come back from its bytes and the conditioners' inputs.

    Decoding never holds a value before its turn, so a model that peeks at the future cannot reach its claim.
    A cascade codes each stage in turn, given what the stage before has decoded.
    """
    stages, sizes = (run.stages, run.pyramid(images)) if isinstance(run, Cascade) else ([run], [images])
    size, claim, round_trip, holds = 0, 0.0, True, True
    for stage, own in zip(stages, sizes, strict=True):
        bits, codec = stage.bits(own, **given), Codec(stage, len(own), stage.given(stage.inputs(own, **given)))
        given["sources"] = decoded = codec.decompress(stream := codec.compress(own))
        least, most = bits.clip(max=CODER_BITS).sum(dtype=np.float64), bits.sum(dtype=np.float64)
        # The coder keeps a least probability for every code, which the likelier ones pay for.
        reserved = max(run.alphabet.levels - 256, 0) / 2**CODER_BITS / np.log(2)
        slack = (SLACK_PER_VALUE + reserved) * own.size + SLACK
        size, claim = size + 8 * len(stream), claim + float(most)
        round_trip &= np.array_equal(decoded, own)
        holds &= bool(round_trip and least - slack <= 8 * len(stream) <= most + slack)
    png, webp = (None if run.alphabet.tokens else file_bits_per_dim(images, kind) for kind in ("png", "webp"))
    return Proof(len(images), claim / images.size, size / images.size, png, webp, round_trip, holds)


class Codec:
    """Both directions run one compiled loop, at one batch size, on one device, so they see the very same numbers."""

    def __init__(self, run: Run, count: int, given: Arrays) -> None:
        from constriction import stream  # only a proof needs it

        self.coders, self.distributions = stream.queue, stream.model.Categorical(perfect=False)
        self.order, self.count, self.given, self.dtype = run.model.order, count, given, run.alphabet.dtype
        self.batch = min(count, run.sampling_batch_size // jax.device_count())
        self.weights = jax.device_put(jax.device_get(run.weights), jax.local_devices()[0])

        def choose(start: Array, log_probs: Array, positions: Array, channel: int) -> tuple[Array, Array]:
            values = jax.ShapeDtypeStruct(log_probs.shape[:2], jnp.int32)
            return start, io_callback(self.code, values, jnp.exp(log_probs), start, positions, channel, ordered=True)

        def loop(model: ImageModel, given: Batch, start: Array) -> Array:
            return decode(ImageDecoder(model, given), self.batch, choose, start)[1]

        self.loop = jax.jit(with_weights(run.graph, loop))

    def compress(self, images: np.ndarray) -> bytes:
        encoder, tokens = self.coders.RangeEncoder(), self.order.to_tokens(images).astype(np.int32)

        def write(probabilities: np.ndarray, places: tuple) -> np.ndarray:
            encoder.encode(values := tokens[places].ravel(), self.distributions, probabilities)
            return values

        self.drive(write, "Encoding")
        return encoder.get_compressed().tobytes()

    def decompress(self, stream: bytes) -> np.ndarray:
        decoder = self.coders.RangeDecoder(np.frombuffer(stream, np.uint32))
        return self.drive(lambda probabilities, _: decoder.decode(self.distributions, probabilities), "Decoding")

    def drive(self, coder: Coder, label: str) -> np.ndarray:
        self.coder, batches = coder, []
        with progress(label, self.count) as bar:
            for start in range(0, self.count, self.batch):
                which = np.minimum(np.arange(start, start + self.batch), self.count - 1)
                tokens = self.loop(self.weights, {name: array[which] for name, array in self.given.items()}, start)
                batches.append(np.asarray(tokens)[: self.count - start])
                bar.update(len(batches[-1]))
        return self.order.to_images(np.concatenate(batches)).astype(self.dtype)

    def code(self, *arguments: Array) -> np.ndarray:
        """This codes one channel of one pass. The batch's padding and the unused lanes are not coded."""
        probabilities, start, positions, channel = map(np.asarray, arguments)
        images, lanes = min(self.batch, self.count - int(start)), positions >= 0
        places = slice(start, start + images), positions[lanes], channel
        values = np.zeros(probabilities.shape[:2], np.int32)
        coded = self.coder(
            probabilities[:images, lanes].reshape(-1, probabilities.shape[-1]).astype(np.float64), places
        )
        values[:images, lanes] = coded.reshape(images, -1)
        return values
