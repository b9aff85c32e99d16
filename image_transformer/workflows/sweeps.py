"""Many experiments from one command, which any number of processes can share."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import jax

from image_transformer import devices, hosts
from image_transformer.config import Config, single
from image_transformer.files import location
from image_transformer.messages import Diverged, counted, require, say
from image_transformer.run import load_run
from image_transformer.settings import replace
from image_transformer.training.folder import RunFolder
from image_transformer.training.locks import Taken, lock
from image_transformer.workflows.experiment import samples_file, save_pictures, set_up
from image_transformer.workflows.results import (
    Results,
    Trial,
    require_own_results,
    run_folder,
    runs_in,
    sweep_results,
    write_results,
)


def sweep(
    configs: Mapping[str, Any], out: str | Path, seeds: Sequence[int] = (), init_from: str | Path | None = None
) -> Results:
    """Train each named config under each seed, in a folder of its own under `out`. The best comes first.

    Finished runs are skipped, as are those that another process has in hand, and a stopped one resumes.
    """
    devices.use_cores()
    require(configs, "There are no configs to sweep.")
    configs, start = {name: single(config, "A sweep") for name, config in configs.items()}, time.time()
    require(not RunFolder(out).record_file.exists(), f"{out} is a run. Name a folder for the sweep's runs with --out.")
    require(not location(out).is_file(), f"{out} is a file. Name a folder with --out.")
    require_own_results(out)
    planned = {
        run_folder(out, name, seed).path: replace(config, {"train.seed": seed})
        for name, config in configs.items()
        for seed in seeds or [config.train.seed]
    }
    for name, seed, folder in runs_in(out):
        if name in configs and folder.path not in planned and folder.begun:
            changed = "; ".join(folder.differences(folder.resumed(replace(configs[name], {"train.seed": seed})), {}))
            require(not changed, f"{folder.path} would be averaged with other runs: {changed}. Use a new --out.")

    waiting = list(planned)
    while waiting:  # a process that had a run in hand may have died meanwhile
        taken = [path for path in waiting if not take_turn(RunFolder(path), planned[path], init_from, start)]
        if taken == waiting:
            say(f"Other processes have {counted(len(taken), 'run')} in hand. The last to finish completes the table.")
            break
        waiting = taken
    found = sweep_results(out) if any(runs_in(out)) else []
    trials = (Trial(own.name, own.settings, [run for run in own.runs if run.folder in planned]) for own in found)
    return Results(trial for trial in trials if trial.runs)


def take_turn(folder: RunFolder, config: Config, init_from: str | Path | None, start: float) -> bool:
    """Bring a run to its end, unless another process has it in hand."""
    with ExitStack() as held:
        free, turn = False, folder.path.parent / ".turns" / folder.path.name
        with hosts.together(), suppress(Taken):
            if hosts.is_first():
                turn.mkdir(parents=True, exist_ok=True)
                held.enter_context(lock(turn))
                free = True
        if not hosts.from_first(free):
            return False
        # A later sweep tries a run that diverged again, since a plug-in may have been mended.
        if not hosts.from_first(folder.record_file.is_file() and folder.record.get("diverged", 0) > start):
            say(f"\n{folder.path}")
            finish(folder, config, init_from)
    write_results(folder.path.parent)
    return True


def finish(folder: RunFolder, config: Config, init_from: str | Path | None) -> None:
    job, validation = set_up(config, folder, init_from)
    try:
        job.fit(folder)  # of a finished run, this only checks that it is ours
        if not hosts.from_first(samples_file(folder, config.data).exists()):
            save_pictures(load_run(folder.path), validation.images, folder, job.preview)
    except Diverged as error:
        say(str(error))
        with hosts.together():
            if hosts.is_first():
                folder.write_record(folder.record | {"diverged": time.time()})
    jax.clear_caches()  # or every run's compiled programs would stay in memory
