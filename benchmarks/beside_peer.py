"""Time this package beside the PyTorch peer on one machine, and print the ratios.

    python -m benchmarks.beside_peer PYTHON_WITH_TORCH [ROUNDS]

The two take turns, and each figure is the median of its rounds.
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

PEER, EXPERIMENTS = Path(__file__).with_name("torch_peer.py"), Path(__file__).parent.parent / "experiments"
Rates = dict[tuple[str, int], float]  # images/s, by job and batch size


def rates(*command: str | Path) -> Rates:
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return {(row["job"], row["batch"]): row["images_per_s"] for row in map(json.loads, lines)}


def peer_rate(peer: Rates, job: str, batch: int) -> float:
    """A batch larger than any of the peer's is set beside its largest."""
    return peer[job, max(size for kind, size in peer if kind == job and size <= batch)]


def compare(peer_python: str, rounds: int) -> None:
    measured: dict[tuple[str, str, int], list[float]] = defaultdict(list)
    for _ in range(rounds):
        peer = rates(peer_python, PEER)
        on_cpu = ("train", 4) in peer
        results = {"peer": peer}
        for name in ["peer_cpu"] if on_cpu else ["cifar10_paper", "cifar10_fast"]:
            command = ("-m", "image_transformer", "benchmark", EXPERIMENTS / f"{name}.toml", "--json")
            results[name] = rates(sys.executable, *command, "--jobs", "train", "sample")
        for name, result in results.items():
            for (job, batch), rate in result.items():
                measured[name, job, batch].append(rate)

    medians = {key: median(measured["peer", *key]) for key in peer}
    print(f"{'experiment':14} {'job':6} {'batch':>5} {'images/s':>9} {'peer':>9} {'ratio':>6}")
    for (name, job, batch), ours in measured.items():
        if name != "peer":
            rate, theirs = median(ours), peer_rate(medians, job, batch)
            print(f"{name:14} {job:6} {batch:5} {rate:9.2f} {theirs:9.2f} {rate / theirs:5.2f}x")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    compare(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 3)
