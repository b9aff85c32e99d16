"""Does a run use what it is given? Scores its test images with their own labels or small images, and with others'.

python -m experiments.conditioning_check RUN
"""

import sys

import numpy as np

import image_transformer as it
from image_transformer.measuring.choosing import held_out
from image_transformer.measuring.evaluation import standard_error

run = it.load(sys.argv[1])
arrays = it.examples(run, sys.maxsize)
images = arrays.pop("images")
((name, own),) = arrays.items()

shuffled = np.random.default_rng(0).permutation(own)
true, wrong = (run.bits(images, **{name: given}).mean((1, 2, 3), dtype=float) for given in (own, shuffled))
error = standard_error(wrong - true, held_out(run, None, None).images.hashes)
print(
    f"{len(images):,} images: {true.mean():.4f} bits/dim with their own {name}, {wrong.mean():.4f} with shuffled ones."
)
print(f"Paired difference: {(wrong - true).mean():.4f} ± {error:.4f}")
