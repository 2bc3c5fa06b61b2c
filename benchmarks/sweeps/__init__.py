"""Parameter sweeps from trainable to untrainable models, which set the thresholds of `diagnose`.

A sweep varies one parameter of one model, and a short training run labels each of its points. To
add a sweep, list it in `mlps.py` or `language_models.py`, and run `python -m benchmarks.sweeps`.
"""

from benchmarks.sweeps import language_models, mlps
from benchmarks.sweeps.points import SweepPoint

SWEEP_POINTS: list[SweepPoint] = [*mlps.SWEEP_POINTS, *language_models.SWEEP_POINTS]
