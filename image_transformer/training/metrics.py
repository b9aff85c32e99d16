"""A run's measurements, as metrics.jsonl and as TensorBoard events."""

import json
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from image_transformer import hosts
from image_transformer.errors import UserError, require
from image_transformer.files import naming, write_whole

Row = dict[str, float]


def read_metrics(folder: Path) -> list[Row]:
    path = folder / "metrics.jsonl"
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []
        require(all(isinstance(row, dict) and "step" in row for row in rows), "a row has no step")
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}. Mend the line, or move the file away.") from error
    return rows


def has_tensorboard() -> bool:
    try:
        import_module("tensorboardX")  # slow to import, and only training uses it
    except ImportError:
        return False
    return True


class MetricsWriter:
    """Only the first host writes."""

    def __init__(self, folder: Path, step: int) -> None:
        """Rows after `step`, where training resumes, are dropped: they are about to be measured again."""
        self.path, self.events = folder / "metrics.jsonl", None
        self.rows = [row for row in read_metrics(folder) if row["step"] <= step] if hosts.is_first() else []
        if hosts.is_first():
            self.write_rows()
        if hosts.is_first() and has_tensorboard():
            from tensorboardX.event_file_writer import EventsWriter

            (folder / "tensorboard").mkdir(exist_ok=True)
            # Unlike the usual writer, this one has no thread, in which a full disk's error would get lost.
            self.events = EventsWriter(str(folder / "tensorboard" / "events"))
            self.write_event(step=step + 1, session_log={"status": "START"})  # TensorBoard drops later rows too

    def add(self, step: int, row: Row) -> None:
        self.rows.append({"step": step, **row})
        if hosts.is_first():
            self.write_rows()
            self.write_event(step=step, summary={"value": [{"tag": k, "simple_value": v} for k, v in row.items()]})

    def write_event(self, **fields: object) -> None:
        if self.events:
            from tensorboardX.proto.event_pb2 import Event

            with naming(self.path.parent / "tensorboard"):
                self.events.write_event(Event(wall_time=time.time(), **fields))
                self.events.flush()

    def write_rows(self) -> None:
        # The file is short. Replacing it leaves no half line, and works in buckets, which cannot append.
        write_whole(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))

    def close(self) -> None:
        if self.events:
            with suppress(OSError):  # each event was flushed, so any failure has been raised already
                self.events.close()
