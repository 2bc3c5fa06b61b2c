"""A timing case, and the procedure that measures its time, peak memory and error."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.harness import MIB, format_duration, measure_peak_memory, measure_seconds

COLUMNS = ("time", "peak MiB", "baseline", "speedup", "error")

# A case is repeated until its total time, the baseline's included, reaches a budget. The larger
# budget applies until there are TARGET_REPEATS measurements.
TARGET_REPEATS = 3
MAX_REPEATS = 30
SLOW_CASE_BUDGET_SECONDS = 2.5
FAST_CASE_BUDGET_SECONDS = 0.4


@dataclass(frozen=True)
class TimingCase:
    """One row of a timing table.

    Attributes:
        name: The row's label.
        function: The call to time.
        baseline_name: The label of `baseline`.
        baseline: The call that `function` is compared with, if any.
        compute_error: Maps the results of `function` and of `baseline` to an error.
    """

    name: str
    function: Callable[[], Any]
    baseline_name: str = ""
    baseline: Callable[[], Any] | None = None
    compute_error: Callable[[Any, Any], float] | None = None


def get_reported_error(spectrum: Any, _baseline_result: Any) -> float:
    """Return the estimate that `spectrum` gives of its own rounding error."""
    return spectrum.error


def should_repeat(repeat_count: int, total_seconds: float) -> bool:
    """Return whether to time a case again after `repeat_count` runs in `total_seconds`."""
    if repeat_count < TARGET_REPEATS:
        return total_seconds < SLOW_CASE_BUDGET_SECONDS
    return repeat_count < MAX_REPEATS and total_seconds < FAST_CASE_BUDGET_SECONDS


def run_case(case: TimingCase) -> tuple[str, ...]:
    """Measure `case`, and return one formatted cell for each of `COLUMNS`.

    The function and its baseline each run once as a warm-up, which gives the memory and the error.
    They then alternate, and the minimum time of each is reported.
    """
    result, peak_bytes = measure_peak_memory(case.function)
    baseline_result = case.baseline() if case.baseline else None
    times: list[float] = []
    baseline_times: list[float] = []
    while should_repeat(len(times), sum(times) + sum(baseline_times)):
        times.append(measure_seconds(case.function))
        if case.baseline:
            baseline_times.append(measure_seconds(case.baseline))
    baseline = speedup = error = ""
    if case.baseline:
        baseline = f"{case.baseline_name}: {format_duration(min(baseline_times))}"
        speedup = f"{min(baseline_times) / min(times):.3g}x"
    if case.compute_error:
        error = f"{case.compute_error(result, baseline_result):.0e}"
    return format_duration(min(times)), str(peak_bytes // MIB), baseline, speedup, error
