"""Searches for the best learning rate, and for the step count that reaches a target loss.

Every finished run is a row [job, method, steps, learning rate, seed, validation loss, test loss]
of losses.jsonl. Several processes may append to that file.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.jobs.catalog import Job
from benchmarks.jobs.tasks import Split
from benchmarks.jobs.training import build_initialized_model, evaluate_loss, train_model

RESULTS_PATH = Path(__file__).with_name("losses.jsonl")
SEED_COUNT = 3
# The candidates around a learning rate. A base job also tries two grid points below, because
# rates that are too high can all have the same loss.
LARGER_JOB_RATE_FACTORS = (1, 0.5, 2)
BASE_JOB_RATE_FACTORS = (*LARGER_JOB_RATE_FACTORS, 0.25)
MAX_BUDGET_HALVINGS = 3
MAX_BUDGET_DOUBLINGS = 1


class RunLosses(NamedTuple):
    """The losses of one run after its last step."""

    validation: float
    test: float


def get_run_losses(
    job: Job, method: str, step_count: int, learning_rate: float, seed: int
) -> RunLosses:
    """Return the cached losses of `job` initialized by `method`, training it on a cache miss.

    The run has `step_count` steps, a peak `learning_rate` and the random seed `seed`.
    """
    key = [job.name, method, step_count, learning_rate, seed]
    for row in map(json.loads, RESULTS_PATH.read_text().splitlines()):
        if row[: len(key)] == key:
            return RunLosses(*row[len(key) :])
    model, _ = build_initialized_model(job, method, seed)
    train_model(job, model, step_count, learning_rate, seed)
    losses = RunLosses(
        validation=evaluate_loss(job, model, Split.VALIDATION),
        test=evaluate_loss(job, model, Split.TEST),
    )
    with RESULTS_PATH.open("a") as file:
        print(json.dumps([*key, *losses]), file=file)
    return losses


def find_learning_rate(job: Job, method: str, step_count: int) -> float:
    """Return a learning rate for `job` and `method` at a local minimum of the validation loss.

    Each candidate is trained for `step_count` steps with seed 0.
    """
    if step_count != job.step_count:
        learning_rate = find_learning_rate(job, method, job.step_count)
    elif job.base_job:
        learning_rate = find_learning_rate(job.base_job, method, job.base_job.step_count) / 2
    else:
        learning_rate = job.initial_learning_rate

    def get_validation_loss(candidate: float) -> float:
        return get_run_losses(job, method, step_count, candidate, seed=0).validation

    factors = LARGER_JOB_RATE_FACTORS if job.base_job else BASE_JOB_RATE_FACTORS
    while True:
        best_rate = min((learning_rate * factor for factor in factors), key=get_validation_loss)
        if best_rate == learning_rate:
            return learning_rate
        learning_rate = best_rate


def get_test_losses(job: Job, method: str, step_count: int) -> np.ndarray:
    """Return the test loss of each seed for `job` initialized by `method`.

    Each run has `step_count` steps, at the best learning rate for that step count.
    """
    learning_rate = find_learning_rate(job, method, step_count)
    runs = [
        get_run_losses(job, method, step_count, learning_rate, seed) for seed in range(SEED_COUNT)
    ]
    return np.array([losses.test for losses in runs])


def compute_speedup(job: Job, method: str, target_loss: float) -> float:
    """Return `job.step_count` divided by the steps that `method` needs to reach `target_loss`.

    The budget is halved or doubled until two budgets bracket `target_loss`, and the loss is then
    interpolated linearly in ln(steps). If none do, the result for the last budget is a bound.
    """
    step_count = job.step_count
    loss = get_test_losses(job, method, step_count).mean()
    reaches_target = loss <= target_loss
    for _ in range(MAX_BUDGET_HALVINGS if reaches_target else MAX_BUDGET_DOUBLINGS):
        next_step_count = step_count // 2 if reaches_target else 2 * step_count
        next_loss = get_test_losses(job, method, next_step_count).mean()
        if (next_loss <= target_loss) != reaches_target:
            fraction = (target_loss - loss) / (next_loss - loss)
            return job.step_count / step_count / (next_step_count / step_count) ** fraction
        step_count = next_step_count
        loss = next_loss
    return job.step_count / step_count
