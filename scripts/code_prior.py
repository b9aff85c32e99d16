"""A class-conditional prior over codes of CIFAR-10, from a k-means tokeniser of 2 x 2 patches.

python -m scripts.code_prior --data CIFAR --out FOLDER
"""

import argparse
import time
from pathlib import Path

import numpy as np
from sklearn.cluster import MiniBatchKMeans

import image_transformer as it
from image_transformer.data.loading import open_dataset
from image_transformer.data.source import DataConfig
from image_transformer.pictures import contact_sheet

CODES = 256


def patches(images: np.ndarray) -> np.ndarray:
    return images.reshape(-1, 16, 2, 16, 2, 3).swapaxes(2, 3).reshape(-1, 12).astype(np.float32)


def decoded(codes: np.ndarray, codebook: np.ndarray) -> np.ndarray:
    squares = codebook[codes[..., 0]].round().astype(np.uint8).reshape(-1, 16, 16, 2, 2, 3)
    return squares.swapaxes(2, 3).reshape(-1, 32, 32, 3)


def seconds_for_one(run: it.Run) -> float:
    times = []
    for seed in range(12):
        start = time.perf_counter()
        run.sample(1, seed=seed)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def main(data: str, out: Path, minutes: float) -> None:
    splits, arrays = open_dataset(DataConfig(source=data)).given, {}
    tokeniser = MiniBatchKMeans(CODES, random_state=0).fit(patches(splits["train"].spread(1000)[:]["images"]))
    for name, split in splits.items():
        codes = tokeniser.predict(patches(split[:]["images"])).reshape(-1, 16, 16)
        arrays |= {f"{name}_codes": codes.astype(np.uint8), f"{name}_labels": split.labels}
    out.mkdir(parents=True, exist_ok=True)
    np.savez(out / "codes.npz", classes=splits["train"].classes, **arrays)

    settings = {"data.source": out / "codes.npz", "data.tokens": True, "data.levels": CODES, "train.minutes": minutes}
    settings |= {"model.conditioning": "class", "model.label_dropout": 0.1, "model.radius": 1, "train.batch_size": 16}
    settings["model.attention"] = "window_2d"
    run = it.train(it.read_config(None, settings), out / "run")
    print(it.evaluate(run, limit=1000))
    samples = run.sample(80, 0.9, labels=np.repeat(run.classes, 8), guidance=3)
    contact_sheet(decoded(samples, tokeniser.cluster_centers_), run.classes).save(out / "samples.png")

    # Speed does not depend on the weights, so one step will do.
    raster = it.train(it.read_config(None, {"model.order": "raster", "train.steps": 1}, run.config), out / "raster")
    print(f"One grid: {seconds_for_one(run):.4f} s as a wavefront, {seconds_for_one(raster):.4f} s in raster order.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=2)
    args = parser.parse_args()
    main(args.data, args.out, args.minutes)
