"""A run's measurements, as metrics.jsonl and as TensorBoard events."""

import json
from pathlib import Path

from image_transformer.files import write_whole

Row = dict[str, float]


def read_metrics(folder: Path) -> list[Row]:
    path = folder / "metrics.jsonl"
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]  # a killed run may leave half a line


class MetricsWriter:
    def __init__(self, folder: Path, step: int) -> None:
        """Rows after `step`, where training resumes, are dropped: they are about to be measured again."""
        from tensorboardX import SummaryWriter  # slow to import, and only training needs it

        self.path = folder / "metrics.jsonl"
        kept = [row for row in read_metrics(folder) if row["step"] <= step]
        write_whole(self.path, "".join(json.dumps(row) + "\n" for row in kept))
        self.seconds = kept[-1]["seconds"] if kept else 0.0  # of training so far
        self.events = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def write(self, step: int, row: Row) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        for name, value in row.items():
            self.events.add_scalar(name, value, step)

    def close(self) -> None:
        self.events.close()
