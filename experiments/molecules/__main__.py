"""python -m experiments.molecules COMMAND"""

import argparse
import csv
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from image_transformer.commands import CommandLine, config_from
from image_transformer.messages import counted, require
from image_transformer.settings import replace

VARIANTS = {
    "relations": {"model.relations": True, "model.bonded_only": False},
    "no-relations": {"model.relations": False, "model.bonded_only": False},
    "bonded-only": {"model.relations": True, "model.bonded_only": True},
}


def in_words(result: dict[str, Any]) -> str:
    text = "RMSE {rmse:.3f} and MAE {mae:.3f} on {count} ({split}), at step {step:,}"
    return text.format(count=counted(result["molecules"], "molecule"), **result)


def config_of(args: argparse.Namespace) -> Any:
    from experiments.molecules.config import Config

    return config_from(args, Config(), {"data.target": args.target, "data.smiles": args.smiles})


def train(args: argparse.Namespace) -> None:
    """Train, or resume."""
    config = config_of(args)
    from experiments.molecules import run

    print(in_words(run.train(config, args.out).evaluate("validation")))


def compare(args: argparse.Namespace) -> None:
    """Train on several random splits: with relations, without them, and with attention along bonds only."""
    config = config_of(args)
    require(args.splits >= 2, f"--splits must be at least 2, not {args.splits}.")
    from experiments.molecules import run

    for name, settings in VARIANTS.items():
        configs = [replace(config, settings | {"data.split_seed": seed}) for seed in range(args.splits)]
        runs = [run.train(own, f"{args.out}/{name}-{seed}") for seed, own in enumerate(configs)]
        for split in ("validation", "test"):
            scores = [trained.evaluate(split)["rmse"] for trained in runs]
            each = " ".join(f"{score:.3f}" for score in scores)
            print(f"{name}, {split}: RMSE {mean(scores):.3f} ± {stdev(scores):.3f} ({each})", flush=True)


def evaluate(args: argparse.Namespace) -> None:
    """Measure the root mean squared error."""
    from experiments.molecules.run import MoleculeRun

    result = MoleculeRun(args.run).evaluate(args.split, args.data)
    print(json.dumps(result) if args.json else in_words(result))


def predict(args: argparse.Namespace) -> None:
    """Print a prediction for each molecule, as CSV."""
    require(bool(args.molecules) != bool(args.data), "Give either SMILES, or a CSV file with --data.")
    from experiments.molecules.run import MoleculeRun
    from experiments.molecules.table import read_table

    run = MoleculeRun(args.run)
    if args.data:
        table = read_table(args.data, args.smiles or run.config.data.smiles)
        smiles, predictions = table.smiles, run.predict_graphs(table.graphs)
    else:
        smiles, predictions = args.molecules, run.predict(args.molecules)
    rows = zip(smiles, (f"{value:.6g}" for value in predictions), strict=True)
    csv.writer(sys.stdout, lineterminator="\n").writerows([("smiles", "prediction"), *rows])


def main(arguments: Sequence[str] | None = None) -> None:
    line = CommandLine("molecules", "Attention over a molecule's graph, to predict a measured property.", ["rdkit"])
    training, comparing = (line.training(command, data="a CSV file") for command in (train, compare))
    for add in (training, comparing):
        add("--target", metavar="COLUMN", help="the property to predict")
        add("--smiles", metavar="COLUMN", help="(default: smiles)")
    comparing("--splits", type=int, default=5, metavar="N", help="(default: 5)")
    line.evaluating(evaluate, split="test")

    add = line.on_a_run(predict)
    add("molecules", nargs="*", metavar="SMILES")
    add("--data", type=Path, metavar="FILE.csv")
    add("--smiles", metavar="COLUMN", help="(default: as in training)")
    line.run(arguments)


if __name__ == "__main__":
    main()
