"""Training a model of molecules, and what can be done with a trained one."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from experiments.molecules.config import Config
from experiments.molecules.graphs import Graph, parse
from experiments.molecules.model import MoleculeModel, Molecules, padded
from experiments.molecules.table import read_table
from image_transformer import training
from image_transformer.data.splits import SPLITS
from image_transformer.messages import require, say
from image_transformer.training import Job, RunFolder, TrainedModel, begin, build, open_run, restore

BATCH = 64  # for predicting


def train(config: Config, out: str | Path) -> "MoleculeRun":
    require(config.data.source, "Name the CSV file with --data.")
    config = begin(folder := RunFolder(out), config)
    table = read_table(source := str(Path(config.data.source).expanduser()), config.data.smiles, config.data.target)
    data = config.data.replace(source=Path(source).resolve(), target=table.target)
    splits = table.splits(data.split_seed)
    known, validation = splits["train"], splits["validation"]
    mean, deviation = table.values[known].mean(), table.values[known].std()
    require(0 < deviation < np.inf, f"{table.target} must vary among the training molecules.")
    say(f"Predicting {table.target!r}: " + ", ".join(f"{len(rows):,} {name}" for name, rows in splits.items()) + ".")

    sizes = training.padded_lengths(np.array([len(graph.traits) for graph in table.graphs]), data.buckets)
    sizes[validation] = sizes.max()

    def examples(rows: np.ndarray) -> Molecules:
        return Molecules([table.graphs[n] for n in rows], (table.values[rows] - mean) / deviation, sizes[rows])

    # Rounded, so that another machine's sums count as the same run's.
    metadata = {
        "fingerprint": table.fingerprint,
        "mean": float(f"{mean:.12g}"),
        "deviation": float(f"{deviation:.12g}"),
    }
    model, config = build(partial(MoleculeModel, config.model), config.train.seed), replace(config, data=data)
    seen = table.digests[np.append(known, validation)]  # validation chooses the checkpoint
    parts = examples(known), examples(validation)
    Job(config, model, *parts, "error_per_variance", {"molecules": metadata}, seen).fit(folder)
    return MoleculeRun(out)


class MoleculeRun(TrainedModel[Config]):
    def __init__(self, path: str | Path) -> None:
        folder, config = open_run(path, "molecules", Config())
        super().__init__(*restore(folder, config, partial(MoleculeModel, config.model)))
        self.metadata, self._predict = folder.record["molecules"], self.compiled(MoleculeModel.__call__)

    def predict(self, smiles: list[str]) -> np.ndarray:
        """The predictions are in the units of the target column."""
        require(not isinstance(smiles, str), "predict takes a list of SMILES.")
        return self.predict_graphs(list(map(parse, smiles)))

    def predict_graphs(self, graphs: list[Graph]) -> np.ndarray:
        predictions, atoms = np.empty(len(graphs)), [len(graph.traits) for graph in graphs]
        for number, prediction in training.by_length(self._predict, padded, graphs, atoms, 32, BATCH):
            predictions[number] = prediction
        return predictions * self.metadata["deviation"] + self.metadata["mean"]

    def evaluate(self, split: str = "test", data: str | None = None) -> dict[str, Any]:
        """Data other than the run's own is taken whole, less what the run has seen."""
        require(split in SPLITS, f"The split is one of {', '.join(SPLITS)}, not {split!r}.")
        own = self.config.data
        table = read_table(data or own.source, own.smiles, own.target)
        if table.fingerprint == self.metadata["fingerprint"]:
            rows = table.splits(own.split_seed)[split]
        else:
            require(data, f"{own.source} has changed since training. To score what is new in it, name it with --data.")
            rows = np.arange(len(table.graphs)) if split == "train" else self.unseen(table.digests, "molecules")
            split = "all"
        errors = self.predict_graphs([table.graphs[n] for n in rows]) - table.values[rows]
        scores = {"rmse": float(np.sqrt(np.square(errors).mean())), "mae": float(np.abs(errors).mean())}
        return scores | {"split": split, "molecules": len(rows), "target": table.target, "step": self.step}
