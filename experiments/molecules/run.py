"""Training a model of molecules, and what can be done with a trained one."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from experiments.molecules.batches import Molecules, padded
from experiments.molecules.config import Config
from experiments.molecules.graphs import Graph, parse
from experiments.molecules.model import MoleculeModel
from experiments.molecules.table import read_table
from experiments.runs import StoredRun, fit
from image_transformer.batching import by_length
from image_transformer.data.names import SPLITS
from image_transformer.errors import require
from image_transformer.messages import say
from image_transformer.training.buckets import padded_lengths
from image_transformer.training.folder import RunFolder
from image_transformer.training.trainer import check_libraries

BATCH = 64  # for predicting


def train(config: Config, out: str | Path) -> "MoleculeRun":
    require(config.data.source, "Name the CSV file with --data.")
    check_libraries()
    table = read_table(config.data.source, config.data.smiles, config.data.target)
    data = replace(config.data, source=str(Path(config.data.source).resolve()), target=table.target)
    splits = table.splits(data.split_seed)
    training, validation = splits["train"], splits["validation"]
    mean, deviation = table.values[training].mean(), table.values[training].std()
    require(0 < deviation < np.inf, f"{table.target} must vary among the training molecules.")
    say(f"Predicting {table.target!r}: " + ", ".join(f"{len(rows):,} {name}" for name, rows in splits.items()) + ".")

    sizes = padded_lengths(np.array([len(graph.traits) for graph in table.graphs]), data.buckets)
    sizes[validation] = sizes.max()

    def examples(rows: np.ndarray) -> Molecules:
        return Molecules([table.graphs[n] for n in rows], (table.values[rows] - mean) / deviation, sizes[rows])

    # Rounded, so that another machine's sums count as the same run's.
    facts = {
        "fingerprint": table.fingerprint,
        "mean": float(f"{mean:.12g}"),
        "deviation": float(f"{deviation:.12g}"),
    }
    fit(
        RunFolder(out),
        replace(config, data=data),
        {"molecules": facts},
        partial(MoleculeModel, config.model),
        (examples(training), examples(validation)),
        "error_per_variance",
        table.digests[np.append(training, validation)],  # validation chooses the checkpoint
    )
    return MoleculeRun(out)


class MoleculeRun(StoredRun[Config]):
    def __init__(self, path: str | Path) -> None:
        super().__init__(path, "molecules", Config())
        self.model = self.compiled(MoleculeModel.__call__)

    def make_model(self, rngs: nnx.Rngs) -> MoleculeModel:
        return MoleculeModel(self.config.model, rngs)

    def predict(self, smiles: list[str]) -> np.ndarray:
        """In the units of the target column."""
        require(not isinstance(smiles, str), "predict takes a list of SMILES.")
        return self.predict_graphs(list(map(parse, smiles)))

    def predict_graphs(self, graphs: list[Graph]) -> np.ndarray:
        predictions, atoms = np.empty(len(graphs)), [len(graph.traits) for graph in graphs]
        for number, prediction in by_length(self.model, padded, graphs, atoms, 32, BATCH):
            predictions[number] = prediction
        return predictions * self.facts["deviation"] + self.facts["mean"]

    def evaluate(self, split: str = "test", data: str | None = None) -> dict[str, Any]:
        """Data other than the run's own is taken whole, less what the run has seen."""
        require(split in SPLITS, f"The split is one of {', '.join(SPLITS)}, not {split!r}.")
        own = self.config.data
        table = read_table(data or own.source, own.smiles, own.target)
        if table.fingerprint == self.facts["fingerprint"]:
            rows = table.splits(own.split_seed)[split]
        else:
            require(
                data, f"{own.source} has changed since training. To score all that is new in it, name it with --data."
            )
            rows = np.arange(len(table.graphs)) if split == "train" else self.unseen(table.digests, "molecules")
            split = "all"
        errors = self.predict_graphs([table.graphs[n] for n in rows]) - table.values[rows]
        scores = {"rmse": float(np.sqrt(np.square(errors).mean())), "mae": float(np.abs(errors).mean())}
        return scores | {"split": split, "molecules": len(rows), "target": table.target, "step": self.step}
