"""When a run is logged and validated, and when it stops early because it is learning its data by heart."""

import math
from dataclasses import dataclass

LOGGED_STEPS = 100
FEWEST_STEPS_APART = 5
GROWTH = 0.2  # checks by epochs lie at least this share of the steps so far apart, so a long run has few
MARGIN, PATIENCE = 0.005, 4  # a run stops after this many scores in a row that are this share worse than its best


def evenly_spaced(count: int, last: int) -> set[int]:
    return {-(-last * n // count) for n in range(1, count + 1)}


def by_epochs(epoch: float, interval: float, last: int) -> set[int]:
    """Steps at the ends of epochs, for as long as they lie closer than the even validations' `interval`."""
    steps, step = set[int](), 0.0
    while (gap := epoch * math.ceil(max(GROWTH * step, FEWEST_STEPS_APART) / epoch)) < interval and step + gap < last:
        steps.add(round(step := step + gap))
    return steps


def logged_steps(validated: set[int], validations: int, last: int) -> set[int]:
    """About a hundred, and all that are validated. None lies so near a check by epochs that its mean would be noise."""
    count = validations * math.ceil(LOGGED_STEPS / validations)
    even = evenly_spaced(count, last)
    checks = validated - even
    return validated | {step for step in even if all(abs(step - check) >= last / count / 2 for check in checks)}


@dataclass
class EarlyStop:
    """Checkpoints hold it, so a resumed run stops at the same step."""

    best: float | None = None
    best_step: int = 0
    strikes: int = 0

    def add(self, step: int, validation: float, training: float = math.inf) -> None:
        """A score that is worse for another reason, such as a high learning rate, may yet recover."""
        if self.best is None or validation <= self.best:
            self.best, self.best_step = validation, step
        overfits = validation > (1 + MARGIN) * self.best and training < self.best
        self.strikes = self.strikes + 1 if overfits else 0

    def is_due(self, step: int) -> bool:
        """It also gives the run as long again as its best took."""
        return self.strikes >= PATIENCE and step >= 2 * self.best_step
