"""How well a linear classifier tells the classes from each layer's features. The model is given no label.

python3 bootstrap.py --group probes python -m scripts.linear_probe RUN [--data DATA]
"""

import argparse
import math

import numpy as np
from flax import nnx
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import image_transformer as it
from image_transformer.data.splits import SPLITS
from image_transformer.evaluation.held_out import pick_images


def probe(name: str, features: list[np.ndarray], labels: list[np.ndarray], penalties: tuple[float, ...]) -> None:
    """The strength of the penalty is chosen on validation images."""
    train, validation, test = zip(features, labels, strict=True)
    models = [make_pipeline(StandardScaler(), LogisticRegression(C=c, max_iter=2000)).fit(*train) for c in penalties]
    best = max(models, key=lambda model: model.score(*validation))
    accuracy = best.score(*test)
    error = math.sqrt(accuracy * (1 - accuracy) / len(test[1]))
    print(f"{name:20} validation {best.score(*validation):6.1%}   test {accuracy:6.1%} ± {error:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("--data")
    parser.add_argument("--images", type=int, nargs=3, default=[50000, 2000, 10000], help="at most, from each split")
    args = parser.parse_args()

    run = it.load(args.run)
    parts = [
        pick_images(run, args.data, name).images.spread(count) for name, count in zip(SPLITS, args.images, strict=True)
    ]
    parts = [part.numbered(parts[0].classes, "the data")[:] for part in parts]
    images, labels = ([part[key] for part in parts] for key in ("images", "labels"))
    print(", ".join(f"{len(part):,} {name}" for name, part in zip(SPLITS, images, strict=True)), "images")

    probe("pixels", [part.reshape(len(part), -1).astype(np.float32) for part in images], labels, (1e-4, 1e-3))
    fresh = type(run.model)(run.config.model, run.image_shape, rngs := nnx.Rngs(0), run.classes)
    for _, module in nnx.iter_graph(fresh):  # maps that start at zero would make every untrained layer the identity
        if isinstance(module, nnx.Linear) and not module.kernel[...].any():
            module.kernel[...] = nnx.initializers.lecun_normal()(rngs.params(), module.kernel.shape)
    for name, model in (("untrained", it.Run(fresh, run.config)), ("trained", run)):
        features = [model.features(part) for part in images]
        for layer in range(run.config.model.layers + 1):
            probe(f"{name}, layer {layer}", [part[:, layer] for part in features], labels, (0.1, 1, 10))


if __name__ == "__main__":
    main()
