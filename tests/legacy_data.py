"""Data that today's rules read otherwise than those of format version 1.

stored_runs/1/readings.json holds what that release made of each: its run's metadata and hashes.
"""

import shutil

import numpy as np
from PIL import Image
from tiny import ROOT, noise, write_pictures

NAMES = [f"{n:02}.png" for n in range(30)]
IMAGES, GREYS = noise(30), noise(30, (4, 6, 1))


def save_as(folder, mode, images=IMAGES):
    folder.mkdir()
    for name, image in zip(NAMES, images, strict=True):
        Image.fromarray(image.squeeze()).convert(mode).save(folder / name)


def write_all(root):
    """Gives each set's data settings, by its name."""
    root.mkdir()
    for mode, images in (("RGB", IMAGES), ("RGBA", IMAGES), ("L", GREYS), ("LA", GREYS)):
        save_as(root / mode, mode, images)
    write_pictures(root / "twelve_bits", NAMES, GREYS * np.uint16(16))
    write_pictures(root / "split_names", [f"{('training', 'test')[n % 2]}_set/cat/{n}.png" for n in range(30)])
    write_pictures(root / "refused_now", [f"train{2014 + n % 2}/{n}.png" for n in range(30)])
    write_pictures(root / "with_heic", NAMES)
    shutil.copy(ROOT / "tests/pictures/sideways.heic", root / "with_heic")
    write_pictures(root / "patches", NAMES[:5], noise(5, (4, 48, 1)))
    np.savez(root / "ones.npz", imgs=IMAGES // 128)
    np.savez(root / "keys.npz", x_train=IMAGES[:20] / 255, x_dev=IMAGES[20:] / 255)
    np.save(root / "planes.npy", GREYS[:3, ..., 0].repeat(2, 1))
    shape = {"size": 4, "width": 6, "channels": 3}
    return {path.name: shape | {"fit": "patches" if path.name == "patches" else "resize"} for path in root.iterdir()}
