"""DINOv2's class token (Oquab et al. 2023, arXiv:2304.07193), from weights in the `transformers` library's layout."""

import hashlib
import io
import json
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax import Array
from jaxtyping import Float, UInt8

from image_transformer import devices
from image_transformer.constants import FEATURES
from image_transformer.files import cache_root, write_whole
from image_transformer.messages import UserError, require, require_library, with_progress
from image_transformer.training.batches import in_batches

FILES = ("config.json", "model.safetensors")
IMAGENET_MEAN, IMAGENET_SD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
LARGEST_SIDE = 1036


def files_of(name: str) -> list[Path]:
    """The model's files: in a local folder, in the hub's cache, or else fetched into that."""
    if (folder := Path(name).expanduser()).is_dir():
        require(all((folder / file).is_file() for file in FILES), f"{name} must hold {' and '.join(FILES)}.")
        return [folder / file for file in FILES]
    require_library("huggingface_hub", "huggingface-hub", "Fetching features")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        found = [(file, try_to_load_from_cache(name, file)) for file in FILES]
        return [Path(path if isinstance(path, str) else hf_hub_download(name, file)) for file, path in found]
    except Exception as error:  # the hub's client passes on those of its HTTP library, which changes between releases
        raise UserError(
            f"{name} is no folder, and cannot be fetched from the model hub ({type(error).__name__}).\n"
            f"With a network, run `hf download {FEATURES} {' '.join(FILES)} --local-dir DIR`. Then pass --features DIR."
        ) from error


def bicubic_matrix(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """PyTorch's bicubic resizing, which the weights expect. JAX's has another kernel and other edges."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    x = np.abs(taps - centres[:, None])
    weights = np.where(x <= 1, (1.25 * x - 2.25) * x**2 + 1, -0.75 * (((x - 5) * x + 8) * x - 4))
    return (weights[..., None] * (taps.clip(0, old - 1)[..., None] == np.arange(old))).sum(1).astype(np.float32)


def resize(x: Float[Array, "batch height width depth"], side: int) -> Float[Array, "batch side side depth"]:
    return jnp.einsum("bhwd,ih,jw->bijd", x, bicubic_matrix(x.shape[1], side), bicubic_matrix(x.shape[2], side))


def class_token(
    weights: dict[str, Array], images: UInt8[Array, "batch height width _"], config: dict, side: int
) -> Float[Array, "batch features"]:
    def linear(name: str, x: Array) -> Array:
        kernel = weights[f"{name}.weight"]
        return x @ kernel.reshape(len(kernel), -1).T + weights[f"{name}.bias"]

    def norm(name: str, x: Array) -> Array:
        standard = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=config["layer_norm_eps"])
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    patch, cells, batch = config["patch_size"], side // config["patch_size"], len(images)
    pixels = (resize(images / 255, side).clip(0, 1) - IMAGENET_MEAN) / IMAGENET_SD
    patches = pixels.reshape(batch, cells, patch, cells, patch, 3).transpose(0, 1, 3, 5, 2, 4)
    x = linear("embeddings.patch_embeddings.projection", patches.reshape(batch, cells**2, -1))
    first, grid = jnp.split(weights["embeddings.position_embeddings"], [1], 1)
    grid = resize(grid.reshape(1, *[config["image_size"] // patch] * 2, -1), cells).reshape(1, cells**2, -1)
    x = jnp.concatenate([(weights["embeddings.cls_token"] + first).repeat(batch, 0), x + grid], 1)

    for layer in (f"encoder.layer.{n}" for n in range(config["num_hidden_layers"])):
        y = norm(f"{layer}.norm1", x)
        parts = (linear(f"{layer}.attention.attention.{name}", y) for name in ("query", "key", "value"))
        heads = (part.reshape(*x.shape[:2], config["num_attention_heads"], -1) for part in parts)
        y = linear(f"{layer}.attention.output.dense", jax.nn.dot_product_attention(*heads).reshape(x.shape))
        x += weights[f"{layer}.layer_scale1.lambda1"] * y
        y = jax.nn.gelu(linear(f"{layer}.mlp.fc1", norm(f"{layer}.norm2", x)), approximate=False)
        x += weights[f"{layer}.layer_scale2.lambda1"] * linear(f"{layer}.mlp.fc2", y)
    return norm("layernorm", x[:, 0])


class Dinov2:
    """This gives the features of uint8 images, which it first enlarges to a square of `side` pixels."""

    def __init__(self, name: str, side: int) -> None:
        config_file, weights_file = files_of(name)
        try:
            config, content = json.loads(config_file.read_bytes()), weights_file.read_bytes()
            weights, patch = safetensors.numpy.load(content), int(config["patch_size"])
            usual = config["model_type"] == "dinov2" and "encoder.layer.0.mlp.fc1.weight" in weights
        except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise UserError(f"{name} is damaged, or is no DINOv2 model: {error!r}.") from error
        require(usual, f"{name} is not DINOv2 of the small, base or large size.")
        fits = 0 < side <= LARGEST_SIDE and side % patch == 0
        require(fits, f"The side must be a multiple of {patch}, up to {LARGEST_SIDE}, not {side}.")
        devices.use_cores()
        self.title, self.identity = f"{name} at {side} pixels", hashlib.sha256(content + b"%d" % side).digest()
        compiled = devices.per_device(partial(class_token, config=config, side=side))
        self.network = partial(compiled, devices.replicate({key: x.astype(np.float32) for key, x in weights.items()}))
        tokens = 512 if devices.platform() == "cpu" else 32768  # for each device at a time
        self.batch_size = jax.device_count() * max(tokens // (side // patch) ** 2, 1)

    def __call__(self, images: np.ndarray) -> Float[np.ndarray, "images features"]:
        batches = in_batches(self.network, images.__getitem__, len(images), self.batch_size)
        with devices.matmul_precision("float32"):
            return np.concatenate(list(with_progress("Features", len(images), batches)))

    def cached(self, images: np.ndarray) -> Float[np.ndarray, "images features"]:
        """The same, kept on disk under a hash of the weights, the side and the pixels."""
        digest = hashlib.sha256(self.identity + repr(images.shape).encode())
        digest.update(np.ascontiguousarray(images).data)
        path = cache_root() / "features" / f"{digest.hexdigest()[:20]}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.load(path)
        np.save(file := io.BytesIO(), features := self(images))
        with suppress(OSError):  # the figures need no cache
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, file.getvalue())
        return features
