"""What each ingredient of the default model is worth: one change at a time, at equal training time.

python -m scripts.ingredients --data tfds:cifar10 [--minutes M] [--seeds N...] [EXPERIMENT]
"""

import argparse

import image_transformer as it
from image_transformer.settings import Settings, settings_of


def one_change_each(config: it.Config, minutes: float) -> dict[str, it.Config]:
    model = config.model
    changes: dict[str, Settings] = {
        "no_colour_differences": {"model.colour_differences": False},
        "no_adaptive_filter": {"model.adaptive_filter": False},
        "no_token_shift": {"model.token_shift": False},
        "plain_layers": {"model.macaron": False, "model.layers": model.layers * (2 if model.macaron else 1)},
        "adam": {"optimizer.kind": "adam", "optimizer.learning_rate": 4e-3},
        "dmol": {"model.distribution": "dmol"},
        "previous_pixel": {"model.embedding": "previous_pixel", "model.order": "raster"},
        "raster": {"model.order": "raster"},
        "averaged_weights": {"optimizer.average_decay": 0.98},
    }
    shared = {"train.minutes": minutes, "train.validations": 1, "train.validation_images": 512}
    short = it.read_config(None, shared, config)
    # An experiment may lack an ingredient already, or the part that has it.
    keys = settings_of(short).keys()
    changed = {name: it.read_config(None, change, short) for name, change in changes.items() if change.keys() <= keys}
    return {"as_it_is": short} | {name: other for name, other in changed.items() if other != short}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiment", nargs="?")
    parser.add_argument("--data", required=True)
    parser.add_argument("--minutes", type=float, default=0.5)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--out", default="runs/ingredients")
    args = parser.parse_args()
    configs = one_change_each(it.read_config(args.experiment, {"data.source": args.data}), args.minutes)
    print(it.sweep(configs, args.out, args.seeds))
