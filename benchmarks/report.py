"""The figures of benchmarks.accelerator as rows for the tables of the docs."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from tabulate import tabulate

from benchmarks.beside_peer import peer_rate

Row = dict[str, Any]  # "check", "ok", and the check's own figures
Cells = Iterator[list[str]]


def doc_rows(rows: list[Row]) -> str:
    """Markdown. The first row is the device's."""
    device, measured = rows[0]["device"], [row for row in rows if "error" not in row]

    def of(kind: str) -> list[tuple[str, Row]]:
        return [(row["check"].partition(":")[2], row) for row in measured if row["check"].partition(":")[0] == kind]

    def records() -> Cells:
        for name, row in of("record") + of("cascade"):
            times = (f"{row[key]:,.0f} s" for key in ("training_seconds", "compile_seconds"))
            bits = "at most " * row.get("bound", False) + f"{row['bits_per_dim']:.3f}"
            yield [f"`{name}.toml`", device, *times, f"{row['steps']:,}", bits]

    def speeds() -> Cells:
        peer = {(own["job"], own["batch"]): own["images_per_s"] for _, row in of("peer") for own in row["rates"]}
        peer = peer if device.startswith("1 x") else {}  # it uses only one
        for name, row in of("speed"):
            for job, batch, rate in ((own["job"], own["batch"], own["images_per_s"]) for own in row["rates"]):
                theirs = [f"{(their := peer_rate(peer, job, batch)):,.2f}", f"{rate / their:.2f}"] if peer else ["", ""]
                yield [f"{device}, `{name}.toml`", f"{job} at batch {batch:,}", f"{rate:,.2f}", *theirs]

    def families() -> Cells:
        for name, row in of("family"):
            whole = str(timedelta(seconds=round(row["whole_run_seconds"])))
            arithmetic = f"{row['precision']}, {row['attention']}"
            yield [f"`{name}`", arithmetic, f"{row['images_per_s']:,.0f}", f"{row['peak_memory_mb'] / 1e3:.1f}", whole]

    def precision() -> Cells:
        for row in (row for row in measured if "rounding_bits_per_dim" in row):
            yield [row["check"].partition(":")[2] or "pretrained", device, f"{row['rounding_bits_per_dim']:+.5f}"]

    def ingredients() -> Cells:
        return (cells for _, row in of("ingredients") for cells in row["changes"])

    tables = {
        "results.md, records": (records, "File|Hardware|Training|Compiling|Steps|Bits/dim"),
        "performance.md, beside PyTorch": (speeds, "Hardware and model|Work|Ours, images/s|Peer|Ratio"),
        "accelerators.md, families": (families, "Experiment|Arithmetic|Training, images/s|Peak GB|Whole run"),
        "performance.md, precision": (precision, "Model|Hardware|Bits/dim, less that in float32"),
        "results.md, ingredients": (ingredients, "Bits/dim|SD over seeds|Steps|Seconds|Change"),
    }
    text = f"# {'A rehearsal, whose figures mean nothing, on' if rows[0]['rehearsal'] else 'Measured on'} {device}\n"
    for title, (cells, headings) in tables.items():
        if body := list(cells()):
            text += f"\n## {title}\n\n{tabulate(body, headings.split('|'), 'github', disable_numparse=True)}\n"
    return text
