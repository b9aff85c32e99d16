"""Does a run use what it is given? Scores its test images with their own labels or small images, and with others'.

python -m experiments.conditioning_check RUN
"""

import sys

import numpy as np

import image_transformer as it
from image_transformer.data.loading import open_dataset
from image_transformer.model.small_image import shrink

run = it.load(sys.argv[1])
test = open_dataset(run.config.data).split("test")
images = test[:]["images"]
if run.classes:
    name, own = "labels", test.numbered(run.classes, "the test split").labels
else:
    name, own = "sources", shrink(images, run.config.model.upscale_factor)

shuffled = np.random.default_rng(0).permutation(own)
true, wrong = (run.bits(images, **{name: given}).mean((1, 2, 3), dtype=float) for given in (own, shuffled))
error = (wrong - true).std(ddof=1) / len(images) ** 0.5
print(
    f"{len(images):,} images: {true.mean():.4f} bits/dim with their own {name}, {wrong.mean():.4f} with shuffled ones."
)
print(f"Paired difference: {(wrong - true).mean():.4f} ± {error:.4f}")
