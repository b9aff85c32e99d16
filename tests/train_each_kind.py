"""Trains a run of each conditioning kind: python train_each_kind.py CONFIG OUT [plain | ADDRESS HOSTS INDEX]."""

import sys
from pathlib import Path

from tiny import fit

import image_transformer as it
from image_transformer.training.folder import RunFolder

# Batches of 3 and 19, and 6 validation images, divide among neither 4 nor 8 devices.
KINDS = {
    "none": {"train.shard_state": True},
    "class": {"model.label_dropout": 0.3, "model.augmentation": 0.5, "train.batch_size": 19, "train.accumulation": 2},
    "small_image": {"model.encoder_layers": 1, "model.rematerialise": True, "optimizer.average_decay": 0.5},
}
KINDS["small_image"]["model.upscale_factor"] = 2
PLAIN = {"train.shard_state": False, "train.accumulation": 1, "model.rematerialise": False}

config_file, out, *options = sys.argv[1:]
if len(options) == 3:
    it.join_hosts(options[0], int(options[1]), int(options[2]))
for kind, settings in KINDS.items():
    config = it.read_config(
        config_file, {"model.conditioning": kind} | settings | (PLAIN if "plain" in options else {})
    )
    if kind == "none":  # which also scores and samples
        it.train(config, Path(out, kind))
    else:
        fit(config, RunFolder(Path(out, kind)))
