"""Labels a sweep point by its training progress:

    progress = (prior loss - the point's loss) / (prior loss - the reference model's loss)

All losses are on held-out data, and a model's loss is its minimum over `LEARNING_RATES`. The prior
loss is that of predicting the labels' frequencies. Each task has one reference model that trains
well.
"""

import math
from dataclasses import dataclass

from benchmarks.sweeps import language_models, mlps
from benchmarks.sweeps.points import SweepPoint
from benchmarks.sweeps.tasks import DIGIT_TASK, TEXT_TASK
from benchmarks.sweeps.training import get_held_out_loss

LEARNING_RATES = (3e-3, 1e-3, 3e-4)  # around Adam's default; the first most often suffices
REFERENCE_POINTS = {DIGIT_TASK: mlps.REFERENCE_POINT, TEXT_TASK: language_models.REFERENCE_POINT}
OUTCOME_LABELS = ("learns", "slow", "fails")

# Halfway from the prior to the reference. This threshold was fixed before any run.
MIN_SLOW_PROGRESS = 0.5
# Halfway from the linear and bigram controls, which reach about 0.5, to the reference.
MIN_LEARNING_PROGRESS = 0.75
# Above this, another learning rate cannot change the label, so the remaining ones are skipped.
EARLY_EXIT_PROGRESS = 0.8


@dataclass(frozen=True)
class Outcome:
    """A point's held-out `loss` and `progress`, which above 0.8 is a lower bound."""

    loss: float
    progress: float

    @property
    def label(self) -> str:
        """One of `OUTCOME_LABELS`."""
        if self.progress >= MIN_LEARNING_PROGRESS:
            return "learns"
        return "slow" if self.progress >= MIN_SLOW_PROGRESS else "fails"


def compute_outcome(point: SweepPoint) -> Outcome:
    """Return the outcome of `point`, training only the runs that the results file lacks."""
    reference_point = REFERENCE_POINTS[point.task]
    reference_loss = min(get_held_out_loss(reference_point, rate) for rate in LEARNING_RATES)
    if point is reference_point:
        return Outcome(reference_loss, progress=1.0)
    prior_loss = point.task.compute_prior_loss()
    loss = math.inf
    for learning_rate in LEARNING_RATES:
        loss = min(loss, get_held_out_loss(point, learning_rate))
        progress = (prior_loss - loss) / (prior_loss - reference_loss)
        if progress > EARLY_EXIT_PROGRESS:
            break
    return Outcome(loss, progress)
