"""The trainer's examples: molecules padded to a few sizes."""

import numpy as np

from experiments.molecules.graphs import AMOUNTS, TRAITS, Graph


def padded(graphs: list[Graph], size: int) -> dict[str, np.ndarray]:
    batch: dict[str, np.ndarray] = {
        "traits": np.zeros((len(graphs), size, len(TRAITS)), np.int16),
        "amounts": np.zeros((len(graphs), size, AMOUNTS), np.float32),
        "relations": np.zeros((len(graphs), size, size), np.int16),
        "atoms": np.array([len(graph.traits) for graph in graphs], np.int32),
    }
    for n, (graph, atoms) in enumerate(zip(graphs, batch["atoms"], strict=True)):
        batch["traits"][n, :atoms], batch["amounts"][n, :atoms] = graph.traits, graph.amounts
        batch["relations"][n, :atoms, :atoms] = graph.relations
    return batch


class Molecules:
    """`sizes` holds the number of atoms that each is padded to."""

    def __init__(self, graphs: list[Graph], targets: np.ndarray, sizes: np.ndarray) -> None:
        order = np.argsort(sizes, kind="stable")
        self.graphs, self.targets, self.sizes = [graphs[n] for n in order], targets[order], sizes[order]
        self.buckets = np.unique(sizes, return_counts=True)[1]

    def __len__(self) -> int:
        return len(self.graphs)

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        batch = padded([self.graphs[n] for n in indices], self.sizes[indices[0]])
        return batch | {"targets": self.targets[indices].astype(np.float32)}
