"""What training would take, found by compiling and timing a few steps."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from image_transformer import devices
from image_transformer.config import Config
from image_transformer.messages import counted
from image_transformer.model.image_model import ImageModel
from image_transformer.training.folder import RunFolder
from image_transformer.training.trainer import LESS_MEMORY
from image_transformer.training.weights import arithmetic, count_parameters
from image_transformer.workflows.experiment import set_up


@dataclass(frozen=True)
class Forecast:
    parameters: int
    device: str
    precision: str
    attention: str  # the kernel
    peak_memory_mb: float  # of one accelerator, or on a CPU of the whole process
    device_memory_mb: float
    steps: int
    batch_size: int
    epochs: float
    images_per_s: float
    seconds: float  # of the whole run, with its validations
    compile_seconds: float

    def __str__(self) -> str:
        return (
            f"Parameters: {self.parameters:,}\n"
            f"Device:     {self.device}, in {self.precision} with {self.attention} attention\n"
            f"Memory:     {self.peak_memory_mb:,.0f} MB at the peak, of {self.device_memory_mb:,.0f} MB\n"
            f"Length:     {counted(self.steps, 'step')} at batch {self.batch_size:,}, or {self.epochs:,.2f} epochs\n"
            f"Time:       {timedelta(seconds=round(self.seconds))} at {self.images_per_s:,.1f} images/s, "
            f"after {self.compile_seconds:.0f} s of compiling"
        )


@devices.if_memory_runs_out(LESS_MEMORY)
def dry_run(
    config: Config, out: str | Path, init_from: str | Path | None = None, model: type[ImageModel] = ImageModel
) -> Forecast:
    """What `train` would do with these arguments. It is refused where that would be, and `out` is not touched."""
    setup = set_up(config, folder := RunFolder(out), init_from, model)
    folder.require_usable(setup.config, setup.facts)
    trainer, batch_size = setup.trainer(), config.train.batch_size
    compile_seconds = trainer.compile()
    plan = trainer.plan(folder.record["steps"] if folder.checkpoints.steps() else config.train.steps)
    precision, attention = arithmetic(setup.model)
    return Forecast(
        parameters=count_parameters(setup.model),
        device=devices.describe(),
        precision=precision,
        attention=attention,
        peak_memory_mb=devices.peak_bytes() / 1e6,
        device_memory_mb=devices.memory_limit() / 1e6,
        steps=plan.steps,
        batch_size=batch_size,
        epochs=plan.steps * batch_size / len(setup.training),
        images_per_s=batch_size / plan.step_seconds,
        seconds=plan.seconds,
        compile_seconds=compile_seconds,
    )
