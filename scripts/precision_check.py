"""What bfloat16 does to one checkpoint's validation score, on any device: python -m scripts.precision_check RUN"""

import sys
from unittest import mock

import jax
import jax.numpy as jnp

import image_transformer as it
from image_transformer import devices


def main() -> None:
    for dtype in map(jnp.dtype, ("float32", "bfloat16")):
        with mock.patch.object(devices, "compute_dtype", return_value=dtype), jax.default_matmul_precision("highest"):
            print(f"{dtype}: {it.evaluate(it.load(sys.argv[1]), split='validation').bits_per_dim:.5f} bits/dim")


if __name__ == "__main__":
    main()
