"""Train each job from each initialization, and print the losses and speedups as a Markdown table.

    python -m benchmarks.jobs [JOB ...]

It requires the `benchmarks` extra, and Debian's python3-doc and dataset-fashion-mnist packages.
Finished runs are stored in benchmarks/jobs/losses.jsonl. After a change to the rules of `init_`,
delete its rows there. Without stored runs, all jobs take about two hours on one core. Several
processes can run different jobs at the same time.
"""

from statistics import geometric_mean
from typing import NamedTuple

import torch

from benchmarks.harness import add_selection_argument, create_parser, print_header, print_row
from benchmarks.jobs.catalog import JOBS, Job
from benchmarks.jobs.search import compute_speedup, find_learning_rate, get_test_losses
from benchmarks.jobs.training import DEFAULT_METHOD, INIT_METHOD, build_initialized_model

COLUMNS = (
    "job",
    "default loss",
    "best baseline",
    "baseline loss",
    "`init_` loss",
    "speedup over default",
    "speedup over the better of both",
    "best learning rate",
    "suggested learning rate",
)


class Speedups(NamedTuple):
    """Step ratios of `init_`: against the default, and against the best other initialization."""

    over_default: float
    over_best: float


def get_mean_loss(job: Job, method: str) -> float:
    return get_test_losses(job, method, job.step_count).mean()


def format_loss(job: Job, method: str) -> str:
    losses = get_test_losses(job, method, job.step_count)
    return f"{losses.mean():.3f} ± {losses.std(ddof=1):.3f}"


def find_best_baseline(job: Job) -> str:
    """Return the baseline with the lowest test loss on `job`, or on its base job if it has one."""
    base_job = job.base_job or job
    return min(base_job.baselines, key=lambda method: get_mean_loss(base_job, method))


def compute_init_speedups(job: Job, baseline: str) -> Speedups:
    """Return the speedups of `init_` on `job` in reaching the default initialization's loss.

    The first is relative to the default, and the second to the better of it and `baseline`.
    """
    target_loss = get_mean_loss(job, DEFAULT_METHOD)
    over_default = compute_speedup(job, INIT_METHOD, target_loss)
    if get_mean_loss(job, baseline) < target_loss:
        return Speedups(over_default, over_default / compute_speedup(job, baseline, target_loss))
    return Speedups(over_default, over_default)


def report_job(job: Job) -> Speedups:
    """Print the table row of `job`, and return its speedups. A held-out job is marked with *."""
    baseline = find_best_baseline(job)
    speedups = compute_init_speedups(job, baseline)
    _, report = build_initialized_model(job, INIT_METHOD, seed=0)
    print_row(
        f"{job.name}*" if job.is_held_out else job.name,
        format_loss(job, DEFAULT_METHOD),
        baseline,
        format_loss(job, baseline),
        format_loss(job, INIT_METHOD),
        f"{speedups.over_default:.2f}x",
        f"{speedups.over_best:.2f}x",
        f"{find_learning_rate(job, INIT_METHOD, job.step_count):g}",
        f"{report.learning_rate:.2g}",
    )
    return speedups


def report_mean_speedups(speedups_by_name: dict[str, Speedups]) -> None:
    """Print the geometric means of `speedups_by_name`, excluding the scaled-up jobs."""
    names = [name for name in speedups_by_name if JOBS[name].base_job is None]
    groups = {
        "development": [name for name in names if not JOBS[name].is_held_out],
        "held out": [name for name in names if JOBS[name].is_held_out],
        "all": names,
    }
    print()
    for label, group in groups.items():
        if group:
            over_default = geometric_mean(speedups_by_name[name].over_default for name in group)
            over_best = geometric_mean(speedups_by_name[name].over_best for name in group)
            print(f"{label}: {over_default:.2f}x over the default, {over_best:.2f}x over the best")


def main() -> None:
    parser = create_parser(__doc__)
    add_selection_argument(parser, "jobs", JOBS)
    names = parser.parse_args().jobs
    torch.set_num_threads(1)
    print_header(*COLUMNS)
    report_mean_speedups({name: report_job(JOBS[name]) for name in names})


if __name__ == "__main__":
    main()
