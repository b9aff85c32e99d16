"""The proof of a score: a range coder, driven by the model, compresses images to the bits that it claims."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import io_callback

from image_transformer.cascade import Cascade
from image_transformer.layers.decoding import decode
from image_transformer.messages import counted, progress
from image_transformer.model.image_model import Batch, ImageModel
from image_transformer.model.sampling import ImageDecoder
from image_transformer.pictures import file_bits_per_dim
from image_transformer.run import Run
from image_transformer.training.batches import Arrays
from image_transformer.training.weights import with_weights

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
