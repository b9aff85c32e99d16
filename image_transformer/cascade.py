"""A cascade of runs, coarse to fine (Menick and Kalchbrenner 2019; Ho et al. 2022), and how any run is opened."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np
from tabulate import tabulate

from image_transformer.config import CascadeConfig, Config, Stage, StageSettings, read_config
from image_transformer.data.dataset import shrink
from image_transformer.files import write_whole
from image_transformer.layers.decoding import checked_seed
from image_transformer.messages import UserError, require
from image_transformer.model.image_model import ImageModel
from image_transformer.run import Run, folder_of, load_run, name_of
from image_transformer.sampler import Labels, Level, Sampler, holes_in
from image_transformer.settings import in_section, read_toml, tables_of
from image_transformer.training.batches import Arrays
from image_transformer.training.folder import RunFolder
from image_transformer.training.weights import count_parameters


def load(path: str | Path, model: type[ImageModel] = ImageModel, checkpoint: str | int = "best") -> "Run | Cascade":
    """Open a run's folder, an export, or a shipped model. Nothing in it is executed, so import your own kinds first.

    `checkpoint` is "best" on validation, "latest" or a step. `model` is any subclass that the run was trained with.
    """
    if not (folder := folder_of(path)).is_cascade:
        return load_run(path, model, checkpoint)
    require(checkpoint in ("best", "latest"), f"A cascade's checkpoint is best or latest, not {checkpoint!r}.")
    for number, stage in enumerate(stages := stage_folders(folder), 1):
        require(stage.checkpoints.steps(), f"Stage {number} of {path} has no checkpoint yet. Let it train for longer.")
    return Cascade([load_run(stage.path, model, checkpoint) for stage in stages], read_settings(folder), folder)


def attempts(folder: RunFolder, stage: int) -> list[int]:
    """A stage that is trained again gets a new folder, so that nothing is lost: stage2, then stage2.2, and so on."""
    names = (path.name for path in folder.path.iterdir()) if folder.path.is_dir() else ()
    return [1, *sorted(int(found[1]) for name in names if (found := re.fullmatch(rf"stage{stage}\.(\d+)", name)))]


def stage_folder(folder: RunFolder, stage: int, attempt: int = 1) -> RunFolder:
    return RunFolder(folder.path / (f"stage{stage}" + f".{attempt}" * (attempt > 1)))


def folder_in_use(folder: RunFolder, stage: int) -> RunFolder:
    """A later attempt takes over only once it has finished."""
    first, *later = (stage_folder(folder, stage, attempt) for attempt in attempts(folder, stage))
    return next((own for own in later[::-1] if own.finished), first)


def stage_folders(folder: RunFolder) -> list[RunFolder]:
    return [folder_in_use(folder, stage) for stage in range(1, len(folder.record["factors"]) + 2)]


def read_settings(folder: RunFolder) -> list[StageSettings]:
    stored, keys = read_toml(folder.config_file), StageSettings().values.keys()
    tables = [in_section(f"stage{n + 1}", stored) for n in range(len(folder.record["factors"]) + 1)]
    whole = all(table.keys() >= keys for table in tables)
    require(whole, f"{folder.config_file} is damaged: each stage needs a share, a temperature and a guidance.")
    return [StageSettings(**{key: table[key] for key in keys}) for table in tables]


def write_config(folder: RunFolder, config: CascadeConfig, settings: Sequence[StageSettings]) -> None:
    """The file is itself an experiment, so what the stages share stands once, at its top."""
    import tomli_w  # only writing needs it

    stages = [tables_of(stage.config) for stage in config.stages]
    tables = {"data": stages[-1]["data"], "model": {"conditioning": stages[0]["model"]["conditioning"]}}
    for number, (own, stage) in enumerate(zip(settings, stages, strict=True), 1):
        del stage["data"], stage["model"]["conditioning"]
        tables[f"stage{number}"] = own.values | stage
    write_whole(folder.config_file, tomli_w.dumps(tables))


def stored_config(folder: RunFolder) -> Any:
    """The config of a run, or of the stages that a cascade has in use or has yet to train."""
    if not folder.is_cascade:
        return folder.read_config(Config())
    settings, planned = read_settings(folder), cast(CascadeConfig, read_config(folder.config_file))
    pairs = zip(stage_folders(folder), planned.stages, strict=True)
    configs = (own.read_config(Config()) if own.begun else stage.config for own, stage in pairs)
    return CascadeConfig(tuple(map(Stage, configs, settings)))


class Cascade(Sampler):
    """Each of the `stages` is a run, which samples given the images of the one before.

    Each has a stored temperature and guidance, and samples with those unless it is given others.
    """

    tie = "being a cascade"

    def __init__(self, stages: Sequence[Run], settings: Sequence[StageSettings], folder: RunFolder) -> None:
        for small, large in pairwise(stages):
            takes = getattr(large.conditioners.get("sources"), "shape", None)
            fits = takes == small.image_shape and small.label_names == large.label_names
            require(fits, f"{large.name} does not take the images and the labels of {small.name}.")
        self.stages, self.settings, self.folder, self.name = tuple(stages), tuple(settings), folder, name_of(folder)
        self.config = CascadeConfig(tuple(Stage(run.config, own) for run, own in zip(stages, settings, strict=True)))
        self.image_shape, self.conditioners = stages[-1].image_shape, stages[0].conditioners
        self.alphabet = stages[-1].alphabet
        self.step, self.augmented = sum(run.step for run in stages), any(run.augmented for run in stages)
        self.checkpoint = next((t for t in ("best", "latest") if all(t in run.checkpoint for run in stages)), "latest")

    def __repr__(self) -> str:
        return f"Cascade({self.name!r}, image_shapes={[run.image_shape for run in self.stages]})"

    def _repr_html_(self) -> str:
        rows = [
            (size_of(run), f"{count_parameters(run.model):,}", f"{run.step:,}", temperature, guidance)
            for run, temperature, guidance in zip(self.stages, *self.levels(None, None), strict=True)
        ]
        return str(tabulate(rows, ["Stage", "Parameters", "Step", "Temperature", "Guidance"], "html"))

    def pyramid(self, images: np.ndarray) -> list[np.ndarray]:
        """The images at each stage's size, the smallest first."""
        return list(accumulate(self.config.factors[::-1], shrink, initial=images))[::-1]

    def bits(self, images: np.ndarray, labels: Labels = None) -> np.ndarray:
        """All the stages' bits, float32 [N, H, W, C], with each small pixel's spread over its square.

        Their sum is an upper bound: the cascade can also reach an image by other small images than its own.
        """
        total = np.zeros(np.shape(images), np.float32)
        for run, own in zip(self.stages, self.pyramid(self.inputs(images, labels=labels)["images"]), strict=True):
            factor = self.image_shape[0] // run.image_shape[0]
            total += (run.bits(own, labels) / factor**2).repeat(factor, 1).repeat(factor, 2)
        return total

    def of_one_stage(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UserError(f"{self.name} is a cascade, and this is for one model. Take one, such as run.stages[-1].")

    log_probs = attention = features = resized = of_one_stage

    def given(self, examples: Arrays) -> Arrays:
        return self.stages[0].given(examples | {"images": self.pyramid(examples["images"])[0]})

    def inputs(self, images: np.ndarray, sampling: bool = False, /, **given: Any) -> Arrays:
        first = self.stages[0].inputs(self.stages[0].blank(len(images)), sampling, **given)
        return first | {"images": self.checked(images)}

    def upscaler_for(self, shape: tuple[int, ...]) -> "Cascade":
        """The later stages, from the last one whose input is no larger than this shape."""
        takes = {n: run.conditioners["sources"].shape for n, run in enumerate(self.stages) if n}
        fitting = [n for n, own in takes.items() if np.greater_equal(shape[:2] or 0, own[:2]).all()]
        return Cascade(self.stages[(first := max(fitting, default=1)) :], self.settings[first:], self.folder)

    def levels(self, temperature: Level, guidance: Level) -> tuple[list[float], list[float]]:
        """Each stage's temperature and guidance. A stage may have nothing to guide by, as without classes."""
        count, guides = len(self.stages), [run.model.can_be_guided for run in self.stages]
        temperatures, weights = np.transpose([(own.temperature, own.guidance) for own in self.settings]).tolist()

        def each(given: Level, stored: list[float], noun: str) -> list[float]:
            values = np.array(stored if given is None else given, float)
            require(values.shape in ((), (count,)), f"Give one {noun}, or one for each of the {count} stages.")
            return np.broadcast_to(values, count).tolist()

        weights = each(guidance, np.where(guides, weights, 1).tolist(), "guidance")
        needs = "classes and model.label_dropout, or autoguidance"
        require(
            all(can or weight == 1 for can, weight in zip(guides, weights, strict=True)), f"Guidance needs {needs}."
        )
        return each(temperature, temperatures, "temperature"), weights

    def sample_in_batches(self, *arguments: Any, **given: Any) -> Iterator[np.ndarray]:
        return (sizes[-1] for sizes in self.stages_in_batches(*arguments, **given))

    def stages_in_batches(
        self,
        images: np.ndarray,
        keep_rows: int,
        temperature: Level,
        top_k: int | None,
        top_p: float | None,
        seed: int,
        guidance: Level,
        **given: Any,
    ) -> Iterator[list[np.ndarray]]:
        """A batch has every stage's images, the smallest first."""
        require(given.pop("mask", None) is None, "A cascade takes no mask. Keep rows, or use pretrained:inpaint.")
        self.shape_of(images)
        # Guidance does nothing for the label "any", so images that are drawn from nothing take the classes in turn.
        if self.classes and given.get("labels") is None and not keep_rows and "sources" not in self.conditioners:
            given["labels"] = np.arange(len(images)) % len(self.classes)
        arrays, height, first = self.inputs(images, True, **given), self.image_shape[0], self.stages[0].image_shape[0]
        require(keep_rows or self.conditioners.keys() <= arrays.keys(), "These stages need `sources` to enlarge.")
        require(
            0 <= keep_rows <= height and keep_rows % (height // first) == 0,
            f"A cascade keeps whole rows of its smallest image, so the rows to keep must be a multiple of "
            f"{height // first}, from 0 to {height}, not {keep_rows}.",
        )
        samplers = [
            # A stage's noise must be independent of the noise that made its input.
            run.sampler(own, top_k, top_p, seed_for(run, seed), weight)
            for run, own, weight in zip(self.stages, *self.levels(temperature, guidance), strict=True)
        ]

        def sample(numbers: np.ndarray) -> list[np.ndarray]:
            batch, sizes = {name: array[numbers] for name, array in arrays.items()} | {"numbers": numbers}, []
            for sampler, kept in zip(samplers, self.pyramid(batch["images"]), strict=True):
                holes = holes_in(kept, keep_rows * kept.shape[1] // height)
                sizes.append(np.concatenate(list(sampler(batch | {"images": kept, "holes": holes}))))
                batch["sources"] = sizes[-1]
            return sizes

        # The last chunk also takes what is left over, since a small one would compile every stage again.
        count, size = len(images), max(run.sampling_batch_size for run in self.stages)
        return map(sample, np.split(np.arange(count), range(size, count - size + 1, size)) if count else ())


def seed_for(run: Run, seed: int) -> int:
    return int(np.random.SeedSequence([int(checked_seed(seed)), *run.image_shape]).generate_state(1)[0])


def size_of(run: Run) -> str:
    return f"{run.image_shape[1]} x {run.image_shape[0]}"
