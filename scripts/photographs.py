"""How well the shipped models enlarge and repair photographs, beside bicubic and scikit-image's biharmonic fill.

python -m scripts.photographs --data KODAK            # PSNR on a crop from the centre of each picture
python -m scripts.photographs --pictures docs/pictures
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from skimage import data
from skimage.restoration import inpaint_biharmonic

import image_transformer as it
from image_transformer.data.dataset import shrink
from image_transformer.data.loading import read_whole
from image_transformer.evaluation.native import bits_map
from image_transformer.evaluation.scores import bicubic

SIDE = 80


def psnr(results: np.ndarray, truths: np.ndarray, mask: np.ndarray | None = None) -> str:
    errors = np.square(results.astype(float) - truths).mean((1, 2, 3), where=True if mask is None else mask[..., None])
    return f"{10 * np.log10(255**2 / errors.clip(1 / 12)).mean():.2f} dB"


def biharmonic(images: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.stack([(255 * inpaint_biharmonic(x, mask, channel_axis=2)).round().astype(np.uint8) for x in images])


def measure(folder: str) -> None:
    crops = np.stack(
        [x[(len(x) - SIDE) // 2 :, (x.shape[1] - SIDE) // 2 :][:SIDE, :SIDE] for x in read_whole(folder, 3)]
    )
    run, small = it.load("pretrained:upscale").resized(SIDE, SIDE), shrink(crops, 4)
    print("Enlarging: bicubic", psnr(bicubic(small, 4), crops), flush=True)
    for options in ({}, {"temperature": 0}, {"average": 16}):
        print(f"  {options}", psnr(run.upscale(small, **options), crops), flush=True)

    (row, column), run = np.indices((SIDE, SIDE)), it.load("pretrained:inpaint").resized(SIDE, SIDE)
    masks = {"scratches": ((2 * row + column) % 60 < 6) | ((2 * column - row) % 90 < 4)}
    masks["16-pixel holes"] = (row % 48 // 16 == 1) & (column % 48 // 16 == 1)
    for name, mask in masks.items():
        print(f"Within {name}: biharmonic", psnr(biharmonic(crops, mask), crops, mask), flush=True)
        for options in ({}, {"average": 4}):
            print(f"  {options}", psnr(run.complete(crops, mask=mask, **options), crops, mask), flush=True)


def save_row(path: Path, pictures: dict[str, np.ndarray]) -> None:
    row = Image.fromarray(
        np.hstack([np.pad(x, ((24, 0), (2, 2), (0, 0)), constant_values=255) for x in pictures.values()])
    )
    for number, title in enumerate(pictures):
        place = (number + 0.5) * row.width / len(pictures), 12
        ImageDraw.Draw(row).text(place, title, "black", ImageFont.load_default(15), "mm")
    row.save(path, optimize=True)


def draw(folder: Path) -> None:
    face, run = data.astronaut()[None, 16:240, 112:336], it.load("pretrained:upscale")
    small = shrink(face, 4)
    results = {"input": small.repeat(4, 1).repeat(4, 2), "bicubic": bicubic(small, 4), "upscale": run.upscale(small)}
    results["original"] = face
    save_row(folder / "enlarged.png", {title: images[0] for title, images in results.items()})

    cat = data.chelsea()
    pen = ImageDraw.Draw(sheet := Image.new("L", cat.shape[1::-1]))
    pen.line([(20, 20), (150, 90), (260, 110), (430, 250)], 255, 3)
    pen.line([(330, 10), (300, 150), (180, 290)], 255, 2)
    pen.text((20, 230), "Sample copy", 255, ImageFont.load_default(28))
    for left, top in ((70, 140), (230, 40), (370, 120), (300, 230)):
        pen.rectangle((left, top, left + 15, top + 15), 255)
    damaged = np.where((mask := np.asarray(sheet) > 0)[..., None], np.uint8(255), cat)
    repaired = it.load("pretrained:inpaint").complete(damaged[None], mask=mask)[0]
    save_row(folder / "repaired.png", {"input": damaged, "complete --mask": repaired})

    bits = bits_map(it.load("pretrained:photos").bits(cat[None])[0]).convert("RGB")
    save_row(folder / "bits.png", {"photograph": cat, "--maps": np.asarray(bits)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data")
    parser.add_argument("--pictures", type=Path)
    args = parser.parse_args()
    if args.data:
        measure(args.data)
    if args.pictures:
        draw(args.pictures)
