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
from image_transformer.messages import Diverged, UserError, counted, require, say
from image_transformer.run import load_run
from image_transformer.settings import flatten, read_toml, replace, tables_of
from image_transformer.training.folder import LENGTH, MAY_CHANGE, PLACES, RunFolder
from image_transformer.training.locks import Taken, lock
from image_transformer.training.trainer import Job
from image_transformer.workflows.experiment import set_up
from image_transformer.workflows.report import samples_file, save_pictures
from image_transformer.workflows.results import (
    Results,
    Trial,
    require_own_results,
    run_folder,
    runs_in,
    setting_text,
    sweep_results,
    write_results,
)

Plan = dict[Path, Config]  # each run's folder and config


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
    with hosts.together():
        for path in planned if hosts.is_first() else ():
            path.mkdir(parents=True, exist_ok=True)  # which shows that the sweep is not yet whole

    waiting = list(planned)
    while waiting:  # a process that had a run in hand may have died meanwhile
        taken = [path for path in waiting if not take_turn(RunFolder(path), planned, init_from, start)]
        if taken == waiting:
            say(f"Other processes have {counted(len(taken), 'run')} in hand. The last to finish completes the table.")
            break
        waiting = taken
    found = sweep_results(out) if any(runs_in(out)) else []
    trials = (Trial(own.name, own.settings, [run for run in own.runs if run.folder in planned]) for own in found)
    return Results(trial for trial in trials if trial.runs)


def under_known_names(configs: Mapping[str, Any], out: str | Path) -> dict[str, Any]:
    """A grid names a trial by what varies, which changes as it grows. A trial that `out` has keeps its name there."""
    stored = {name: read_toml(folder.config_file) for name, _, folder in runs_in(out)}
    planned = {name: dict(flatten(tables_of(config))) for name, config in configs.items()}

    def is_same(name: str, old: str) -> bool:
        now, before = planned[name], stored[old]
        free = {key for key in (*PLACES, *MAY_CHANGE, "train.seed") if f"{key}=" not in name + old}
        return all(setting_text(now.get(key)) == setting_text(before.get(key)) for key in {*now, *before} - free)

    def known(name: str) -> str:
        return name if name in stored else next((old for old in sorted(stored) if is_same(name, old)), name)

    return {known(name): config for name, config in configs.items()}


def take_turn(folder: RunFolder, planned: Plan, init_from: str | Path | None, start: float) -> bool:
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
            finish(folder, planned, init_from)
    write_results(folder.path.parent)
    return True


def require_like_its_seeds(job: Job, folder: RunFolder, planned: Plan) -> None:
    """A table averages the runs of one name, so only their seeds may differ, or lengths that are about to grow."""

    def origin(record: Mapping[str, Any]) -> dict[str, Any]:
        return {"its data": record["data"]["fingerprint"], "--init-from": record.get("init_from")}

    for _, _, other in runs_in(folder.path.parent, folder.path.name.rpartition("=")[0]):
        if other.path != folder.path and other.begun:
            changed = other.differences(job.config, {}, {"train.seed", *(LENGTH if other.path in planned else ())})
            changed += [f"{key} differs" for key, _ in origin(other.record).items() - origin(job.metadata).items()]
            require(
                not changed, f"{other.path} would be averaged with other runs: {'; '.join(changed)}. Use a new --out."
            )


def finish(folder: RunFolder, planned: Plan, init_from: str | Path | None) -> None:
    job, validation = set_up(config := planned[folder.path], folder, init_from)
    with hosts.together():
        if not folder.begun or folder.longer_length(job.config):
            require_like_its_seeds(job, folder, planned)
    try:
        job.fit(folder)  # of a finished run, this only checks that it is ours
    except Diverged as error:
        say(str(error))
        with hosts.together():
            if hosts.is_first():
                folder.write_record(folder.record | {"diverged": time.time()})
    else:
        if not hosts.from_first(samples_file(folder, config.data).exists()):
            try:
                save_pictures(load_run(folder.path), validation.images, job.preview)
            except UserError as error:  # such as too little memory to sample, which need not hold up the other runs
                say(f"{folder.path} has no samples: {error}")
    jax.clear_caches()  # or every run's compiled programs would stay in memory
