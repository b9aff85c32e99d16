"""The commands that measure a run: its likelihood, and the quality of its samples."""

import json
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from image_transformer import hosts
from image_transformer.cascade import Cascade, load, write_config
from image_transformer.commands.outputs import require_harmless
from image_transformer.config import CascadeConfig, read_config
from image_transformer.evaluation import sample_quality, scores
from image_transformer.files import write_whole
from image_transformer.messages import require, say, show
from image_transformer.pictures import SHEETS, Beside, save_images
from image_transformer.run import is_shipped
from image_transformer.tables import as_csv
from image_transformer.workflows.results import RESULTS, evaluate_winner, is_sweep

OPTIONS = ("data", "split", "limit", "batch_size", "upscale_images", "temperature", "unconditional", "native")


def evaluate(args: Namespace) -> None:
    options = {name: getattr(args, name) for name in OPTIONS}
    if is_sweep(args.run):
        alone = args.per_image or args.maps or args.prove is not None or args.checkpoint != "best"
        require(not alone, f"--per-image, --maps, --prove and --checkpoint take one run, and {args.run} is a sweep.")
        winner = evaluate_winner(args.run, **options)
        show(json.dumps(asdict(winner) | {"scores": [*map(fields_of, winner.scores)]}) if args.json else winner)
        return
    run = load(args.run, checkpoint=args.checkpoint)
    if args.maps:
        require_harmless(args.maps, [run.folder], [args.data], "--maps")
    if path := args.per_image:
        require(path.suffix.lower() == ".csv" and not path.is_dir(), f"--per-image takes a .csv file, not {path}.")
        require(path.name != RESULTS or not is_sweep(path.parent), f"{path} is a sweep's table. Choose another file.")
        require_harmless(path, [run.folder], [args.data], "--per-image")
        path.parent.mkdir(parents=True, exist_ok=True)
    score = scores.evaluate(run, **options, prove_images=args.prove, maps=args.maps, per_image=bool(path))
    show(json.dumps(fields_of(score)) if args.json else score)
    if (table := score.per_image) and hosts.is_first():
        rows = zip(range(score.images), *(column.tolist() for column in table.values()), strict=True)
        write_whole(path, as_csv(["number", *table], rows))
        say(f"Wrote {path}.")
    require(not score.proof or score.proof.proof_holds, "The proof fails, so this model's scores cannot be trusted.")


def fields_of(score: scores.Score) -> dict[str, Any]:
    fields = asdict(replace(score, per_image=None))
    more = (fields.pop("proof") or {}) | (fields.pop("native") or {})
    del fields["per_image"]
    return fields | more


def quality(args: Namespace) -> None:
    is_run = sample_quality.names_a_run(args.run)
    run: Any = load(args.run, checkpoint=args.checkpoint) if is_run else Path(args.run)
    own = isinstance(run, Cascade) and not is_shipped(args.run)
    require(own or not args.store, "--store is for a cascade of your own. Export a shipped one to have a copy.")
    if args.copies:
        require(args.copies.suffix.lower() in SHEETS, f"--copies is a sheet, such as copies.png, not {args.copies}.")
        require_harmless(args.copies, [run.folder] if is_run else [], [args.data, None if is_run else run])
    options = args.temperature, args.guidance, args.seed, args.features, args.side, args.reference
    result = sample_quality.quality(run, args.data, args.n, *options)
    show("\n".join(map(json.dumps, result.records())) if args.json else result)

    best = min(result.rows, key=lambda row: row.figures.frechet)
    if args.copies:
        samples, *nearest = best.figures.closest.swapaxes(0, 1)
        beside = Beside({}, dict(zip(("nearest", "second", "third"), nearest, strict=True)))
        save_images(args.copies, samples, np.shape(samples), [""] * len(samples), beside)
        say(f"Wrote {args.copies}, for {best.title}.")
    if args.store:
        chosen = zip(run.settings, *run.levels(best.temperature, best.guidance), strict=True)
        settings = [own.replace(temperature=temperature, guidance=guidance) for own, temperature, guidance in chosen]
        write_config(run.folder, cast(CascadeConfig, read_config(run.folder.config_file)), settings)
        say(f"{args.run} now samples at {best.title}.")
