"""Super-resolution beside bicubic enlargement: by figures, and side by side."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from image_transformer.model.conditioners import area_sums
from image_transformer.pictures import Beside, to_picture


@dataclass(frozen=True)
class Quality:
    psnr: float  # in dB, the mean over images
    ssim: float | None  # images under 3 pixels a side have none
    consistency: float  # the mean squared distance of the shrunken result from the input, with white as 1

    def __str__(self) -> str:
        ssim = "" if self.ssim is None else f", SSIM {self.ssim:.3f}"
        return f"PSNR {self.psnr:.2f} dB{ssim}, consistency {self.consistency:.2e}"


def quality(results: np.ndarray, truths: np.ndarray, sources: np.ndarray) -> Quality:
    from skimage.metrics import structural_similarity  # slow to import, and only this needs it

    factor, side = truths.shape[1] // sources.shape[1], min(truths.shape[1:3])
    # The floor is the error of rounding to whole levels; without it one perfect image would make the mean infinite.
    errors = np.square(results.astype(float) - truths).mean((1, 2, 3)).clip(1 / 12)
    window = min(7, side - 1 + side % 2)
    pairs = zip(results, truths, strict=True) if window >= 3 else ()
    ssims = [structural_similarity(a, b, win_size=window, data_range=255, channel_axis=2) for a, b in pairs]
    return Quality(
        psnr=float(10 * np.log10(255**2 / errors).mean()),
        ssim=float(np.mean(ssims)) if ssims else None,
        consistency=float(np.square((area_sums(results, factor) / factor**2 - sources) / 255).mean()),
    )


def bicubic(sources: np.ndarray, factor: int) -> np.ndarray:
    size = (sources.shape[2] * factor, sources.shape[1] * factor)
    return np.stack([np.atleast_3d(np.asarray(to_picture(x).resize(size, Image.Resampling.BICUBIC))) for x in sources])


def beside_bicubic(sources: np.ndarray, factor: int, truths: np.ndarray | None) -> Beside:
    before = {"input": sources.repeat(factor, 1).repeat(factor, 2), "bicubic": bicubic(sources, factor)}
    return Beside(before, {} if truths is None else {"truth": truths})
