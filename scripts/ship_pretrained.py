"""Put a finished CIFAR-10 run into the package as `pretrained`, without what only resuming needs.

python -m scripts.ship_pretrained RUN
"""

import shutil
import sys

import image_transformer as it
from image_transformer.run import PRETRAINED
from image_transformer.training.folder import TRAINED_ON
from image_transformer.training.step import scored_item


def main() -> None:
    run = it.load(sys.argv[1])
    checkpoint = f"checkpoints/{run.step}"
    names = ["run.json", "config.toml", "metrics.jsonl", TRAINED_ON, f"{checkpoint}/notes/metadata"]
    files = [run.folder.path / name for name in names]
    files += [
        path for path in (run.folder.path / checkpoint / scored_item(run.config.optimizer)).rglob("*") if path.is_file()
    ]
    size = sum(path.stat().st_size for path in files)

    if not (
        run.folder.finished and run.label_names[-1:] == ("any",) and run.config.data.source.startswith("tfds:cifar10")
    ):
        sys.exit("It must be a finished run on tfds:cifar10, class-conditional with label dropout.")
    if size > 16e6 or run.folder.path.resolve() == PRETRAINED.resolve():
        sys.exit(f"It must take at most 16 MB, and lie outside the package. This takes {size / 1e6:.1f} MB.")
    shutil.rmtree(PRETRAINED / "checkpoints", ignore_errors=True)
    for path in files:
        copy = PRETRAINED / path.relative_to(run.folder.path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(
            b"" if path.name == "commit_success.txt" else path.read_bytes()
        )  # that mark names a local path
    print(f"Shipped {size / 1e6:.1f} MB. Update docs/pretrained.md, the README and tests/test_stored_runs.py.")


if __name__ == "__main__":
    main()
