"""Training of any model that has a loss, and its run's folder. Nothing here knows of images."""

from .batches import by_length, in_batches, joined, padded_lengths
from .configs import TrainConfig, layered
from .folder import RunFolder
from .optimizers import OptimizerConfig
from .runs import TrainedModel, begin, open_run, restore
from .trainer import Job
from .weights import build

__all__ = ["Job", "OptimizerConfig", "RunFolder", "TrainConfig", "TrainedModel", "begin", "build", "by_length"]
__all__ += ["in_batches", "joined", "layered", "open_run", "padded_lengths", "restore"]
