"""Fréchet and kernel distances from real images, by temperature and guidance. Lower is better.

    python3 bootstrap.py --group quality python -m scripts.sample_quality RUN --features facebook/dinov2-small

The features are "inception", which gives FID and KID, or a DINOv2 model on the Hugging Face hub or in a folder. The
reference is training images. Validation images show the best that is possible at this count, and noise the worst.
"""

import argparse
import warnings
from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance
from transformers import AutoModel

import image_transformer as it

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGENET_MEAN, IMAGENET_SD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=DEVICE)[
    ..., None, None
]


def feature_network(name: str, side: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """It takes uint8 [batch, 3, height, width]."""
    if name == "inception":
        return FrechetInceptionDistance().inception.to(DEVICE)
    model = AutoModel.from_pretrained(name).eval().to(DEVICE)

    def class_token(images: torch.Tensor) -> torch.Tensor:
        enlarged = torch.nn.functional.interpolate(images / 255, side, mode="bicubic", antialias=True).clamp(0, 1)
        return model((enlarged - IMAGENET_MEAN) / IMAGENET_SD).pooler_output

    return class_token


@torch.no_grad()
def features_of(images: np.ndarray, network: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    batches = torch.tensor(images).permute(0, 3, 1, 2).expand(-1, 3, -1, -1).split(32)
    return torch.cat([network(batch.to(DEVICE)).cpu() for batch in batches])


def distances(features: torch.Tensor, reference: torch.Tensor) -> str:
    as_they_are = torch.nn.Identity()
    as_they_are.num_features = features.shape[1]
    frechet = FrechetInceptionDistance(as_they_are)
    kernel = KernelInceptionDistance(as_they_are, subset_size=min(len(features) // 2, 1000))
    for metric in (frechet, kernel):
        metric.update(reference, real=True)
        metric.update(features, real=False)
    torch.manual_seed(0)  # of the subsets
    return "Fréchet {:8.1f}   kernel {:9.4g} (SD over subsets {:.2g})".format(frechet.compute(), *kernel.compute())


def main() -> None:
    warnings.filterwarnings("ignore", ".*will save all extracted features")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("--features", required=True)
    parser.add_argument("--side", type=int, default=224, help="to which images are enlarged for DINOv2")
    parser.add_argument("--data")
    parser.add_argument("-n", type=int, default=2000, help="images on each side, at most")
    parser.add_argument("--temperature", type=float, nargs="+", default=[0.9, 0.95, 1.0])
    parser.add_argument("--guidance", type=float, nargs="+", default=[1.0])
    args = parser.parse_args()

    run, network = it.load(args.run), feature_network(args.features, args.side)
    given = it.examples(run, args.n, args.data, "validation")
    count = len(held_out := given.pop("images"))
    reference = features_of(it.examples(run, count, args.data, "train")["images"], network)
    name = args.features + f" at {args.side} pixels" * (args.features != "inception")

    def report(title: str, images: np.ndarray) -> None:
        print(f"{title:32} {distances(features_of(images, network), reference)}   {name}, {count:,} images", flush=True)

    report("held-out real images", held_out)
    for temperature, guidance in product(args.temperature, args.guidance):
        title = f"temperature {temperature:g}" + f", guidance {guidance:g}" * (guidance != 1)
        report(title, run.sample(count, temperature, guidance=guidance, **given))
    report("uniform noise", np.random.default_rng(0).integers(0, 256, held_out.shape, np.uint8))


if __name__ == "__main__":
    try:
        main()
    except it.UserError as error:
        raise SystemExit(f"error: {error}") from None
