"""Training of any model that has a loss, and its run's folder. Nothing here knows of images."""

from image_transformer.training.batches import by_length, in_batches, joined, padded_lengths
from image_transformer.training.configs import TrainConfig, layered
from image_transformer.training.folder import RunFolder
from image_transformer.training.optimizers import OptimizerConfig
from image_transformer.training.runs import Job, TrainedModel, begin, open_run, restore
from image_transformer.training.weights import build

__all__ = ["Job", "OptimizerConfig", "RunFolder", "TrainConfig", "TrainedModel", "begin", "build", "by_length"]
__all__ += ["in_batches", "joined", "layered", "open_run", "padded_lengths", "restore"]
