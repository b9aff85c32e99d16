"""What a sweep found, read from its runs' folders: as tables, as a figure, and the winner's score on the test set."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from matplotlib.figure import Figure
from tabulate import tabulate

from image_transformer import hosts
from image_transformer.config import Config
from image_transformer.evaluation.scores import Score, evaluate
from image_transformer.files import location, write_whole
from image_transformer.messages import UserError, counted, require, say
from image_transformer.plots import Point, plot_sweep
from image_transformer.run import is_shipped, load_run
from image_transformer.settings import Settings, nearest, read_toml, settings_of
from image_transformer.tables import as_csv, as_latex, as_markdown
from image_transformer.training.folder import LENGTH, MAY_CHANGE, TEST_SCORE, RunFolder
from image_transformer.training.monitoring import read_metrics

RESULTS, FIRST_COLUMNS = "results.csv", ("run", "name", "seed", "status")
COSTS = {"compute": "flops", "seconds": "seconds", "steps": "steps", "parameters": "parameters"}
OPTIONAL = {key for key, value in settings_of(Config()).items() if value is None}
COST_TITLES = {"compute": "training compute, FLOPs", "seconds": "training time, s"}


def run_folder(sweep: str | Path, name: str, seed: int) -> RunFolder:
    return RunFolder(location(sweep) / quote(f"{name},seed={seed}", safe="=,+", errors="surrogateescape"))


def places_in(sweep: str | Path) -> Iterator[tuple[str, int, RunFolder]]:
    """Each run's name, seed and folder, which is empty until its turn comes."""
    for path in location(sweep).iterdir() if location(sweep).is_dir() else ():
        if (found := re.fullmatch(r"(.*),seed=(\d+)", unquote(path.name), re.DOTALL)) and path.is_dir():
            yield found[1], int(found[2]), RunFolder(path)


def runs_in(sweep: str | Path, prefix: str = "") -> Iterator[tuple[str, int, RunFolder]]:
    named = (found for found in places_in(sweep) if found[2].path.name.startswith(prefix))
    return (found for found in named if found[2].config_file.is_file())


def is_sweep(path: str | Path) -> bool:
    return not is_shipped(path) and not RunFolder(path).record_file.exists() and any(places_in(path))


class Outcome(NamedTuple):
    """One run of a sweep. Only a finished one has figures."""

    folder: Path
    seed: int
    status: Literal["finished", "unfinished", "diverged"]
    validation_bits_per_dim: float | None = None  # at its best checkpoint
    test_bits_per_dim: float | None = None
    steps: int | None = None
    seconds: float | None = None
    parameters: int | None = None
    flops: float | None = None


def outcome_of(folder: RunFolder, seed: int) -> Outcome:
    if not folder.finished:
        diverged = folder.record_file.is_file() and "diverged" in folder.record
        return Outcome(folder.path, seed, "diverged" if diverged else "unfinished")
    record, end = folder.record, folder.checkpoints.notes(folder.checkpoints.steps()[-1])["running_means"]
    flops = record.get("flops_per_example", 0) * read_toml(folder.config_file)["train.batch_size"] * end["step"]
    try:
        test = float(json.loads((folder.path / TEST_SCORE).read_bytes())["bits_per_dim"])
    except FileNotFoundError:
        test = None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder.path / TEST_SCORE} is damaged: {error}. Remove it.") from error
    figures = folder.holding().best_score, test, end["step"], end["seconds"], record.get("parameters"), flops or None
    return Outcome(folder.path, seed, "finished", *figures)


def with_spread(values: list[float], digits: int = 4) -> str:
    return f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if values[1:] else "") if values else ""


@dataclass(frozen=True)
class Trial:
    """A trial is one config under each seed."""

    name: str
    settings: Settings
    runs: list[Outcome]

    @property
    def folders(self) -> list[Path]:
        return [run.folder for run in self.runs]

    @property
    def diverged(self) -> bool:
        return any(run.status == "diverged" for run in self.runs)

    @property
    def scores(self) -> list[float]:
        """Each finished run's validation bits/dim. With a seed that diverged, the others would flatter it."""
        return [] if self.diverged else self.each("validation_bits_per_dim")

    @property
    def test_scores(self) -> list[float]:
        """The test scores, or none unless every seed has one."""
        scores = self.each("test_bits_per_dim")
        return scores if len(scores) == len(self.runs) else []

    @property
    def note(self) -> str:
        done = sum(run.status == "finished" for run in self.runs)
        notes = ["augmented"] * (self.settings.get("model.augmentation", 0) > 0)
        notes += [f"{done} of {counted(len(self.runs), 'seed')} finished"] * (done < len(self.runs))
        return f" ({', '.join(notes)})" if notes else ""

    def each(self, figure: str) -> list[float]:
        return [value for run in self.runs if (value := getattr(run, figure)) is not None]

    def mean(self, figure: str, style: str = ",.0f") -> str:
        return format(fmean(values), style) if (values := self.each(figure)) else ""

    def cells(self) -> list[str]:
        score = f"{fmean(self.scores):.4f}" if self.scores else "diverged" if self.diverged else "unfinished"
        spread = f"{stdev(self.scores):.4f}" if self.scores[1:] else ""
        return [score, spread, self.mean("steps"), self.mean("seconds"), self.name + self.note]


def setting_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Results(list[Trial]):
    """A sweep's trials, the best on validation first. They print as a table."""

    def __init__(self, trials: Iterable[Trial]) -> None:
        super().__init__(sorted(trials, key=lambda trial: (fmean(trial.scores or [math.inf]), trial.name)))
        keys = dict.fromkeys(key for trial in self for key in trial.settings)
        self.differing = [key for key in keys if key not in {*MAY_CHANGE, "train.seed"} and self.differ_in(key)]
        # The swept keys are those in the trials' names. A Python caller's own names have none, and stand for them.
        self.swept = [key for key in keys if any(f",{key}=" in f",{trial.name}" for trial in self)]

    def differ_in(self, key: str) -> bool:
        """That a kind's setting is absent under another kind is no difference of its own."""
        return len({setting_text(own.settings.get(key)) for own in self if key in OPTIONAL or key in own.settings}) > 1

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return str(tabulate(*self.for_a_paper()[::-1], "html", disable_numparse=True))

    def table(self, style: str = "text") -> str:
        """The table as "text", "markdown" or "latex". Beside a mean over seeds is their standard deviation."""
        require(style in ("text", "markdown", "latex"), f"A table is text, markdown or latex, not {style!r}.")
        if style != "text":
            return (as_latex if style == "latex" else as_markdown)(*self.for_a_paper())
        headings = ["Validation bits/dim", "SD over seeds", "Steps", "Seconds", "Settings"]
        rows = [trial.cells() for trial in self]
        if any(tests := [with_spread(trial.test_scores) for trial in self]):
            for row, cell in zip([headings, *rows], ["Test bits/dim", *tests], strict=True):
                row.insert(2, cell)
        return tabulate(rows, headings, disable_numparse=True)

    def for_a_paper(self) -> tuple[list[str], list[tuple[str, ...]]]:
        """The headings and the rows. A column with nothing in it is left out."""
        keys = [*dict.fromkeys(self.swept + self.differing)] if self.swept else []
        columns = {key: [setting_text(trial.settings.get(key)) for trial in self] for key in keys}
        columns = (columns or {"Model": [trial.name for trial in self]}) | {
            "Validation bits/dim": [(with_spread(own.scores, 3) or own.cells()[0]) + own.note for own in self],
            "Test bits/dim": [with_spread(trial.test_scores, 3) for trial in self],
            "Seeds": [str(len(trial.runs)) for trial in self],
            **{figure.title(): [trial.mean(figure) for trial in self] for figure in ("parameters", "steps", "seconds")},
        }
        columns = {heading: cells for heading, cells in columns.items() if any(cells)}
        return list(columns), list(zip(*columns.values(), strict=True))

    def records(self) -> list[dict[str, Any]]:
        """A dictionary for each run, with the settings in which the trials differ: the rows of results.csv."""
        keys = dict.fromkeys(self.swept + self.differing)
        return [
            dict(zip(FIRST_COLUMNS, (run.folder.name, trial.name, run.seed, run.status), strict=True))
            | {key: trial.settings.get(key) for key in keys}
            | {figure: value for figure, value in run._asdict().items() if figure != "folder"}
            for trial in self
            for run in trial.runs
        ]

    def plot(self, against: str | None = None, figure: Figure | None = None) -> Figure:
        """The curves, and the scores against a setting, "compute", "seconds", "steps" or "parameters".

        The default is the first swept setting that is a number.
        """
        trials = [trial for trial in self if trial.scores]
        require(trials, "No run of this sweep has finished yet. Name single runs to plot their curves so far.")
        numbers = [key for key in self.swept if any(type(own.settings.get(key)) in (int, float) for own in trials)]
        against = against or next(iter(numbers + self.swept), "")
        known = [*COSTS, *dict.fromkeys(key for trial in trials for key in trial.settings)]
        require(
            against in ("", *known), f"There is no {against!r} to plot against. Did you mean {nearest(against, known)}?"
        )

        def point(trial: Trial) -> Point:
            if against in COSTS:
                costs = trial.each(COSTS[against])
                require(
                    costs, f"The runs of {trial.name} are from before {against} was recorded. Plot against seconds."
                )
                place: Any = fmean(costs)
            else:
                place = trial.settings.get(against) if against else trial.name
            others = [setting_text(trial.settings.get(key)) for key in self.differing if key != against]
            curves = [read_metrics(run.folder) for run in trial.runs if run.status == "finished"]
            place = place if place is None or type(place) in (int, float) else setting_text(place)
            return Point(trial.name + trial.note, curves, trial.scores, place, str(others))

        return plot_sweep([*map(point, trials)], COST_TITLES.get(against, against), figure)


def sweep_results(sweep: str | Path) -> Results:
    """The results of every run in a sweep's folder. Reading them builds no model, and so needs no plug-in."""
    places, by_name = sorted(places_in(sweep), key=lambda found: -found[1]), defaultdict(list)
    files = {name: folder.config_file for name, _, folder in places if folder.config_file.is_file()}
    require(files, f"{sweep} is not the folder of a sweep: it holds none of a sweep's runs.")
    for name, seed, folder in places[::-1]:  # a seed that has not started counts as unfinished
        by_name[name].append(outcome_of(folder, seed))
    return Results(Trial(name, read_toml(file), by_name[name]) for name, file in files.items())


def require_own_results(sweep: str | Path) -> None:
    path = location(sweep) / RESULTS
    header = rb"(\xef\xbb\xbf)?" + b".".join(rb'"?%s"?' % column.encode() for column in FIRST_COLUMNS)
    ours = not path.exists() or (not path.is_dir() and re.match(header, path.read_bytes()))
    require(ours, f"{path} is not a sweep's table, and would be overwritten. Move it, or use another --out.")


def write_results(sweep: str | Path) -> None:
    """Another process may write at the same time, so this goes on until what it wrote last still holds."""
    written = None
    with hosts.together():
        while hosts.is_first() and (records := sweep_results(sweep).records()) != written:
            rows = ([setting_text(x) if isinstance(x, list | bool) else x for x in row.values()] for row in records)
            write_whole(location(sweep) / RESULTS, as_csv(list(records[0]), rows))
            written = records


@dataclass(frozen=True)
class WinnerScore:
    name: str
    bits_per_dim: float  # the mean over seeds
    standard_deviation: float | None
    seeds: list[int]
    scores: list[Score]

    def __str__(self) -> str:
        lines = [f"Seed {seed}: {str(own).splitlines()[0]}" for seed, own in zip(self.seeds, self.scores, strict=True)]
        mean = with_spread([own.bits_per_dim for own in self.scores])
        return "\n".join([*lines, f"{self.name}: {mean} bits/dim, over {counted(len(self.seeds), 'seed')}"])


def evaluate_winner(sweep: str | Path, **options: Any) -> WinnerScore:
    """Score each seed of the trial that is best on validation. `options` are those of `evaluate`.

    Scores of the whole test split are kept, and join the sweep's tables.
    """
    results = sweep_results(sweep)
    ended = {run.folder for trial in results for run in trial.runs if run.status != "unfinished"}
    for path in sorted({folder.path for _, _, folder in places_in(sweep)} - ended):
        raise UserError(f"{path} has not finished, so there is no winner yet. Finish the sweep, or remove that folder.")
    if results.swept and (unequal := [key for key in results.differing if key not in results.swept and key in LENGTH]):
        say(f"The runs also differ in {' and '.join(unequal)}, which was not swept.")
    require((winner := results[0]).scores, f"Every trial of {sweep} has a run that diverged, so there is no winner.")
    usual = not any(options.get(key) for key in ("data", "limit", "unconditional", "native"))
    kept = usual and options.get("split") in (None, "test")
    if kept:
        require_own_results(sweep)
    say(f"The best on validation is {winner.name}.")
    scores = [evaluate(load_run(path), **options) for path in winner.folders]
    if kept:
        with hosts.together():
            for path, score in zip(winner.folders, scores, strict=True) if hosts.is_first() else ():
                write_whole(path / TEST_SCORE, json.dumps(asdict(replace(score, per_image=None))) + "\n")
        write_results(sweep)
    each = [score.bits_per_dim for score in scores]
    spread = stdev(each) if each[1:] else None
    return WinnerScore(winner.name, fmean(each), spread, [run.seed for run in winner.runs], scores)
