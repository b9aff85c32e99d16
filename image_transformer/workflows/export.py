"""An export is a run to hand on: its weights as safetensors, with no optimiser state and no path of its author's."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from image_transformer.cascade import Cascade, size_of, stage_folder, write_config
from image_transformer.config import Config, read_config
from image_transformer.data.built_in import BUILT_IN
from image_transformer.data.source import NOT_INCLUDED
from image_transformer.data.splits import SPLITS
from image_transformer.files import in_a_bucket, is_free, replacing, write_whole
from image_transformer.messages import counted, require
from image_transformer.run import Run
from image_transformer.sampler import as_typed
from image_transformer.settings import flatten, tables_of
from image_transformer.training.folder import RunFolder, new_record
from image_transformer.training.safetensors_file import write_weights
from image_transformer.training.weights import count_parameters

KEPT = ("model_class", "steps", "devices", "factors")  # of a run's record


def export(run: Run | Cascade, out: str | Path, half: bool = False) -> Path:
    """Write the run as a new folder, which opens like any other. With `half`, the weights are rounded to float16."""
    require(not in_a_bucket(out), "An export is written to a local folder.")
    path = Path(out)
    require(is_free(path), f"{out} is in the way. An export needs a new or empty folder.")
    require(run.folder.record_file.is_file(), "Only a stored run can be exported.")
    source, dtype = public_name(run.config.data.source), np.float16 if half else np.float32
    splits = [f"data.{split}_split" for split in SPLITS] * (source == NOT_INCLUDED)
    config: Any = read_config(None, {"data.source": source, **dict.fromkeys(["data.data_dir", *splits])}, run.config)
    (path := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        folder = RunFolder(partial)
        if isinstance(run, Cascade):
            write_record(run, folder, dtype)
            write_config(folder, config, run.settings)
            for number, (stage, own) in enumerate(zip(run.stages, config.stages, strict=True), 1):
                write_run(stage, own.config, stage_folder(folder, number), dtype, stage=number)
        else:
            write_run(run, config, folder, dtype)
        folder.write_hashes(run.folder.training_hashes())
        write_whole(partial / "README.md", model_card(run, source, dtype))
    return path


def public_name(source: str) -> str:
    """The name by which anyone can open the data, if there is one."""
    return source if source in BUILT_IN or source.startswith("tfds:") else NOT_INCLUDED


def write_record(run: Run | Cascade, folder: RunFolder, dtype: type, **more: Any) -> None:
    old = run.folder.record
    record = new_record() | {key: old[key] for key in ("versions", "data", *KEPT) if key in old}
    record |= {"first_format_version": run.folder.first_format_version, "exported": np.dtype(dtype).name}
    folder.path.mkdir(exist_ok=True)
    folder.write_record(record | ({"init_from": NOT_INCLUDED} if "init_from" in old else {}) | more)


def write_run(run: Run, config: Config, folder: RunFolder, dtype: type, **more: Any) -> None:
    import tomli_w  # only writing needs it

    require([*run.image_shape] == run.folder.record["data"]["image_shape"], "Export the run at its own size.")
    tables = tables_of(config)
    for key, value in flatten(tables):
        is_path = any(isinstance(own, str) and re.match(r"/|~|[A-Za-z]:[\\/]", own) for own in np.ravel(value).tolist())
        require(not is_path, f"{key} holds the path {value}, which an export must not. Make it relative in the config.")
    write_record(run, folder, dtype, **more)
    write_whole(folder.config_file, tomli_w.dumps(tables))
    score = run.validation
    write_weights(folder.path, run.weights, dtype, {"step": run.step} | ({"validation": score} if score else {}))
    if run.metrics:
        (folder.path / "metrics.jsonl").write_bytes((run.folder.path / "metrics.jsonl").read_bytes())


def plain(text: object) -> str:
    """Markdown shows this as it is."""
    return re.sub(r"[^\w .,:-]|_", lambda found: f"&#{ord(found[0])};", str(text))


def model_card(run: Run | Cascade, source: str, dtype: type) -> str:
    stages = run.stages if isinstance(run, Cascade) else [run]
    columns: dict[str, list[Any]] = {
        "Images": [size_of(own) for own in stages],
        "Given": [plain(" and ".join(part.noun for part in own.conditioners.values()) or "nothing") for own in stages],
        "Parameters": [f"{count_parameters(own.model):,}" for own in stages],
        "Steps": [f"{own.step:,} at batch {own.config.train.batch_size:,}" for own in stages],
        "Trained on": [plain(own.folder.record.get("devices", "")) for own in stages],
        "Validation bits/dim": [f"{own.validation or np.nan:.3f}" for own in stages],
    }
    if isinstance(run, Cascade):
        columns["Temperature"], columns["Guidance"] = ([*map(as_typed, own)] for own in run.levels(None, None))
    kinds = {kind for own in stages for slot in own.config.model.slots() for kind in own.config.model.parts(slot)}
    kinds |= {own.config.optimizer.part("kind") for own in stages}
    foreign = sorted({kind.name for kind in kinds if not kind.__module__.startswith("image_transformer.")})
    nouns = ("patch", "patches") if run.config.data.fit == "patches" else ("image",)
    images = counted(run.folder.record["data"]["images"]["train"], *nouns)
    commands = {"sources": "upscale FOLDER picture.png", "known": "complete FOLDER picture.png --mask mask.png"}
    command = next((commands[keyword] for keyword in commands if keyword in run.conditioners), "sample FOLDER")
    size = size_of(stages[-1]) + " or any other size" * (not run.tie)
    paragraphs = [
        "---\nlibrary_name: image-transformer\ntags: [autoregressive, image-generation]\n---",
        f"# {'A cascade of Image Transformers' if len(stages) > 1 else 'An Image Transformer'}",
        f"An autoregressive model of {run.alphabet.title(run.image_shape[2])} images of {size}, "
        f"with {np.dtype(dtype).name} weights. It was trained on {images}"
        f"{'' if source == NOT_INCLUDED else f' of {plain(source)}'}, which are not included.",
        f"Classes: {plain(', '.join(run.classes))}." * bool(run.classes),
        tabulate(columns, "keys", "github", disable_numparse=True),
        f"```sh\nimage-transformer {command} --out samples.{'npy' if run.alphabet.tokens else 'png'}\n"
        "image-transformer train --init-from FOLDER --data my_pictures --out runs/tuned\n```",
        f"It needs a `--plugin` that defines {plain(', '.join(foreign))}." * bool(foreign),
        "Opening it executes nothing. `training_hashes.npy` has a hash of each training image, by which scores leave "
        "those out. Anyone who has a picture can tell by it whether that was trained on.",
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"
