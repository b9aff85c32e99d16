"""CIFAR-10 bits/dim against training time, beside the published results.

python -m scripts.records_picture RUN... --out docs/pictures/records.png
"""

import argparse

from matplotlib.figure import Figure

import image_transformer as it
from image_transformer.plots import COLOURS, literal

# Their authors' test figures, without augmentation. Where the training time is known, in seconds, they are points.
PUBLISHED_LEVELS = {"Image Transformer": 2.90, "PixelSNAIL": 2.85, "Sparse Transformer": 2.80}
PUBLISHED_POINTS = {
    "PixelCNN++, 8 Titan X: 10 h and 5 days": ([10 * 3600, 5 * 86400], [3.0, 2.92], "^"),
    "Image Transformer, 8 P100: 4 days": ([4 * 86400], [2.92], "s"),
}
TICKS = {"1 min": 60, "10 min": 600, "1 h": 3600, "10 h": 36000, "4 days": 4 * 86400}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--out", required=True)
    args = parser.parse_args()

    figure = Figure(figsize=(8, 4.6), dpi=120, layout="constrained")
    axes = figure.subplots()
    for path, colour in zip(args.runs, COLOURS, strict=False):
        run = it.load(path)
        rows = [row for row in run.metrics if "validation_bits_per_dim" in row]
        score = it.evaluate(run, unconditional=True)
        print(f"{path}: {score}")
        label = f"{rows[-1]['seconds'] / 60:.0f} min on {run.folder.record['devices']}" + ", augmented" * run.augmented
        axes.plot(
            *zip(*((row["seconds"], row["validation_bits_per_dim"]) for row in rows), strict=True), ":", color=colour
        )
        axes.plot(
            rows[-1]["seconds"],
            score.bits_per_dim,
            "o",
            color=colour,
            label=literal(f"{label}: {score.bits_per_dim:.3f}"),
        )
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
