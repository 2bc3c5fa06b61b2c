"""The time and memory of each call on the CPU, in training steps."""

from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

from benchmarks.harness import (
    MIB,
    format_duration,
    measure_memory_growth,
    measure_seconds,
    print_header,
    print_row,
)
from benchmarks.scale.cases import CALL_FACTORIES, CASES

MAX_REPEAT_COUNT = 5
REPEAT_SECONDS = 3.0  # a call is repeated until its runs have taken this long


class ResourceUsage(NamedTuple):
    """The cost of one call.

    Attributes:
        first_seconds: The time of the first call on the model.
        seconds: The shortest time of the later calls.
        peak_bytes: The growth in resident memory during the second call.
    """

    first_seconds: float
    seconds: float
    peak_bytes: int


def measure_usage(case_name: str, call_name: str) -> ResourceUsage:
    """Return the usage of the call `call_name` on the case `case_name`."""
    case = CASES[case_name]
    create_call = CALL_FACTORIES[call_name]
    small_case = case._replace(width=64, depth=1, vocabulary_size=64, batch_size=1, token_count=16)
    create_call(*small_case.build())()  # loads the libraries
    call = create_call(*case.build())
    first_seconds = measure_seconds(call)
    seconds, peak_bytes = measure_memory_growth(partial(measure_seconds, call))
    durations = [seconds]
    while len(durations) < MAX_REPEAT_COUNT and sum(durations) < REPEAT_SECONDS:
        durations.append(measure_seconds(call))
    return ResourceUsage(first_seconds, min(durations), peak_bytes)


def report_usage(case_names: Sequence[str], call_names: Sequence[str]) -> None:
    """Print the usage of each call on each case. Each is measured in a new process."""
    print_header("model", "call", "time", "in steps", "first call, in steps", "MiB", "in steps")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for case_name in case_names:
            step = pool.submit(measure_usage, case_name, "step").result()
            print_usage(case_name, "training step", step, step)
            for call_name in call_names:
                usage = pool.submit(measure_usage, case_name, call_name).result()
                print_usage(case_name, f"`{call_name}`", usage, step)


def print_usage(case_name: str, label: str, usage: ResourceUsage, step: ResourceUsage) -> None:
    """Print `usage` as a table row, with its ratios to that of a training `step`."""
    print_row(
        case_name,
        label,
        format_duration(usage.seconds),
        f"{usage.seconds / step.seconds:.1f}",
        f"{usage.first_seconds / step.seconds:.1f}",
        usage.peak_bytes // MIB,
        f"{usage.peak_bytes / max(step.peak_bytes, MIB):.1f}",
    )
