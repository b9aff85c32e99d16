"""How what earlier releases stored is read today. Nothing else knows their names.

Format 2 changed only the rules for reading data. In format 3 parts own their settings, and some weights have moved.
Format 4 adds cascades and exports, format 5 a setting and fresh patches, and format 6 alphabets.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from image_transformer.settings import Settings, declared_in
from image_transformer.training.optimizers import is_hidden_matrix

FORMAT_VERSION = 6
FRESH_PATCHES_SINCE = 5  # a run that began earlier resumes with the patches that it had
ADDED = {"norm", "activation", "qk_norm", "biases", "initialisation", "input_dropout", "loss_terms"}
# A stored config used to list these whatever its kinds were.
NOW_OWNED = {"radius", "colour_differences", "adaptive_filter", "window_rows", "components", "mixture_width"}
NOW_OWNED |= {"block_length", "block_height", "block_width", "flange_height", "flange_width", "label_dropout"}
NOW_OWNED |= {"upscale_factor", "encoder_layers", "muon_learning_rate"}
# With all of these and none that was added, a file is a stored config and not one that somebody wrote.
ALWAYS_STORED = {"model.precision", "model.rematerialise", "model.relative_distance", "optimizer.average_decay"}
ALWAYS_STORED |= {"optimizer.muon_learning_rate", "train.shard_state", "train.checkpoint_minutes"}


def added_since(version: int) -> set[str]:
    """The settings that a stored config of this format may lack, since their defaults are what it did."""
    added = {3: {"train.cpu_round_values", *(f"model.{name}" for name in ADDED)}}
    added |= {4: {"model.cross_attention", "model.mirror_only"}, 5: {"model.residual"}}
    added |= {6: {"data.levels", "data.tokens"}}
    return {key for since, keys in added.items() if version < since for key in keys}


def upgraded_settings(defaults: Any, settings: Settings) -> Settings:
    """An earlier run's config.toml loses the keys that none of its kinds owns. Any other file is left as it is."""
    if not settings.keys() >= ALWAYS_STORED or any(f"model.{name}" in settings for name in ADDED):
        return settings
    own = declared_in(defaults, settings)
    return {key: value for key, value in settings.items() if key in own or key.partition(".")[2] not in NOW_OWNED}


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """A run that resumes takes today's format. The one that it began in still decides how its data is read."""
    return {"first_format_version": record["format_version"]} | record | {"format_version": FORMAT_VERSION}


def upgraded_notes(notes: dict[str, Any]) -> dict[str, Any]:
    if means := notes.pop("tally", None):
        total, extra = means.pop("total"), means.pop("extra_loss", 0)
        notes["running_means"] = means | {"sums": {"metric": total, "loss": total + extra}}
    if (means := notes.get("running_means")) and means["count"]:  # it may have steps whose gradients were not measured
        means["sums"].setdefault("gradient_norm", math.nan)
    return notes


def former_names(tree: Any) -> Any:
    """Weights, or an optimiser's state that holds trees like them, under their names before format 3."""

    def renamed(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        node = {"combine" if name == "output_projection" else name: former_names(child) for name, child in node.items()}
        conditioners = node.pop("conditioners", {})
        labels = {"labels": conditioners["labels"]["vectors"]} if "labels" in conditioners else {}
        return node | labels | conditioners.get("sources", {})

    return jax.tree.map(renamed, tree, is_leaf=lambda node: isinstance(node, dict))


def former_order(tree: Any) -> list[int]:
    """Today's number of each of the tree's arrays, in the order that their former names gave them."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.leaves(former_names(jax.tree.unflatten(structure, range(len(leaves)))))


def upgraded_state(read: Callable[[str, Any], Any], like: dict[str, Any]) -> dict[str, Any]:
    """An earlier checkpoint's items in the structure of `like`. `read(name, like)` gives one as it is stored."""
    state = {}
    for name, item in like.items():
        arrays = jax.tree.leaves(read(name, former_names(item)))
        state[name] = jax.tree.unflatten(jax.tree.structure(item), [arrays[n] for n in np.argsort(former_order(item))])

    def restacked(path: Any, array: jax.Array) -> jax.Array:
        """Muon stacks its matrices of one shape in the order of their names."""
        if getattr(path[-1], "key", None) != "x".join(map(str, array.shape[1:])):
            return array
        weights, hidden = jax.tree.leaves(like["weights"]), jax.tree.leaves(is_hidden_matrix(like["weights"]))
        stacked = [n for n in former_order(like["weights"]) if hidden[n] and weights[n].shape == array.shape[1:]]
        return jax.jit(lambda x: x[np.argsort(stacked)], out_shardings=array.sharding)(array)

    return jax.tree.map_with_path(restacked, state)
