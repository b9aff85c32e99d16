"""The command that measures sample quality."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any, cast

import numpy as np

from image_transformer.cascade import Cascade, load, write_config
from image_transformer.commands.outputs import require_harmless
from image_transformer.config import CascadeConfig, read_config
from image_transformer.evaluation import sample_quality
from image_transformer.messages import require, say, show
from image_transformer.pictures import SHEETS, Beside, save_images
from image_transformer.run import is_shipped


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
