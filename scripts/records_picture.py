"""CIFAR-10 bits/dim against training time, beside the published results.

python -m scripts.records_picture --run RUN TEST_BITS_PER_DIM --run ... --out docs/pictures/records.png
"""

import argparse

from matplotlib.figure import Figure

from image_transformer.plots import COLOURS, literal
from image_transformer.run import folder_of
from image_transformer.training.monitoring import read_metrics

# Their authors' test figures, without augmentation. Where the training time is known, in seconds, they are points.
PUBLISHED_LEVELS = {"Image Transformer": 2.90, "PixelSNAIL": 2.85, "Sparse Transformer": 2.80}
PUBLISHED_POINTS = {
    "PixelCNN++, 8 Titan X: 10 h and 5 days": ([10 * 3600, 5 * 86400], [3.0, 2.92], "^"),
    "Image Transformer, 8 P100: 4 days": ([4 * 86400], [2.92], "s"),
}
TICKS = {"1 min": 60, "10 min": 600, "1 h": 3600, "10 h": 36000, "4 days": 4 * 86400}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run", nargs=2, action="append", required=True, metavar=("RUN", "SCORE"))
    parser.add_argument("--out", required=True)
    args = parser.parse_args()

    figure = Figure(figsize=(8, 4.6), dpi=120, layout="constrained")
    axes = figure.subplots()
    for (path, score), colour in zip(args.run, COLOURS, strict=False):
        folder, key = folder_of(path), "validation_bits_per_dim"
        seconds, scores = zip(
            *((row["seconds"], row[key]) for row in read_metrics(folder.path) if key in row), strict=True
        )
        label = f"{folder.path.name}, {seconds[-1] / 60:.0f} min on {folder.record['devices']}: {score}"
        axes.plot(seconds, scores, ":", color=colour)
        axes.plot(seconds[-1], float(score), "o", color=colour, label=literal(label))
    axes.plot([], [], ":", color="grey", label="their validation curves, on a few easier images")
    for name, (seconds, scores, marker) in PUBLISHED_POINTS.items():
        axes.plot(seconds, scores, marker, color="black", markerfacecolor="none", label=name)
    for name, level in PUBLISHED_LEVELS.items():
        axes.axhline(level, color="grey", linewidth=0.7)
        axes.annotate(
            f"{name}, {level:.2f}", (0.01, level), xycoords=("axes fraction", "data"), va="bottom", fontsize=9
        )
    axes.set(xscale="log", xlabel="training time", ylabel="CIFAR-10 test bits/dim")
    axes.set_xticks(list(TICKS.values()), list(TICKS))
    axes.minorticks_off()
    axes.legend(fontsize=9, loc="upper right")
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
