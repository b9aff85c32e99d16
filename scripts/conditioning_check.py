"""Does a run use what it is given? Scores its test images with their own inputs, and with others'.

python -m scripts.conditioning_check RUN
"""

import sys

import numpy as np

import image_transformer as it
from image_transformer.evaluation.held_out import held_out
from image_transformer.evaluation.scores import standard_error


def main() -> None:
    run = it.load(sys.argv[1])
    arrays = it.examples(run, sys.maxsize)
    images = arrays.pop("images")
    hashes, true = held_out(run, None, None).images.hashes, run.bits(images, **arrays).mean((1, 2, 3), dtype=float)
    for name, own in arrays.items():
        shuffled = arrays | {name: np.random.default_rng(0).permutation(own)}
        wrong = run.bits(images, **shuffled).mean((1, 2, 3), dtype=float)
        print(f"{len(images):,} images: {true.mean():.4f} bits/dim with their own {name}, {wrong.mean():.4f} shuffled.")
        print(f"Paired difference: {(wrong - true).mean():.4f} ± {standard_error(wrong - true, hashes):.4f}")


if __name__ == "__main__":
    main()
