"""Many experiments from one command, compared on validation images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any
from urllib.parse import quote

import jax
from tabulate import tabulate

from image_transformer import devices, hosts
from image_transformer.config import Config, single
from image_transformer.files import location
from image_transformer.messages import Diverged, require, say
from image_transformer.run import load_run
from image_transformer.settings import replace
from image_transformer.training.folder import RunFolder
from image_transformer.workflows.experiment import samples_file, save_pictures, set_up


@dataclass(frozen=True)
class Trial:
    """A trial is one config under each seed. A run that diverged scores infinity."""

    name: str
    config: Config
    folders: list[Path]
    scores: list[float]  # each run's best validation bits/dim
    ends: list[dict[str, float]]  # the last step and its seconds, of each run that finished

    def cells(self) -> list[str]:
        name = self.name + " (augmented)" * (self.config.model.augmentation > 0)
        if math.inf in self.scores:
            return ["diverged", "", "", "", name]
        steps, seconds = (fmean(end[key] for end in self.ends) for key in ("step", "seconds"))
        spread = f"{stdev(self.scores):.4f}" if len(self.scores) > 1 else ""
        return [f"{fmean(self.scores):.4f}", spread, f"{steps:,.0f}", f"{seconds:,.0f}", name]


def sweep(
    configs: Mapping[str, Any], out: str | Path, seeds: Sequence[int] = (), init_from: str | Path | None = None
) -> list[Trial]:
    """Train each named config under each seed, in a folder of its own under `out`. The best comes first.

    Finished runs are skipped, and a stopped one resumes.
    """
    devices.use_cores()
    configs = {name: single(config, "A sweep") for name, config in configs.items()}
    require(not RunFolder(out).record_file.exists(), f"{out} is a run. Name a folder for the sweep's runs with --out.")
    seeded = {
        name: [replace(config, {"train.seed": seed}) for seed in dict.fromkeys(seeds or [config.train.seed])]
        for name, config in configs.items()
    }
    trials = [Trial(name, config, [], [], []) for name, config in configs.items()]
    for trial in trials:
        for config in seeded[trial.name]:
            folder = RunFolder(location(out) / quote(f"{trial.name},seed={config.train.seed}", safe="=,+"))
            say(f"\n{folder.path}")
            trial.folders.append(folder.path)
            try:
                job, validation = set_up(config, folder, init_from)
                job.fit(folder)  # of a finished run, this only checks that it is ours
                if not hosts.from_first(samples_file(folder, config.data).exists()):
                    save_pictures(load_run(folder.path), validation.images)
                trial.scores.append(min(folder.checkpoints.scores().values()))
                trial.ends.append(folder.checkpoints.notes(folder.checkpoints.steps()[-1])["running_means"])
            except Diverged as error:
                say(str(error))
                trial.scores.append(math.inf)
            jax.clear_caches()  # or every run's compiled programs would stay in memory
    return sorted(trials, key=lambda trial: fmean(trial.scores))


def sweep_table(trials: Sequence[Trial]) -> str:
    headings = ["Validation bits/dim", "SD over seeds", "Steps", "Seconds", "Settings"]
    return tabulate([trial.cells() for trial in trials], headings, disable_numparse=True)
