"""Code that the benchmarks share: time and memory measurement, arguments and Markdown tables."""

import argparse
import ctypes
import gc
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import psutil

MIB = 2**20
MEMORY_POLL_INTERVAL_SECONDS = 0.01


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Call `function`, and return the elapsed wall-clock seconds and the result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall-clock seconds that one call of `function` takes."""
    return time_call(function)[0]


def release_free_memory() -> None:
    """Return freed memory to the operating system, since its reuse would hide later growth."""
    gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def measure_memory_growth[T](function: Callable[[], T]) -> tuple[T, int]:
    """Call `function`, and return the result and this process's peak growth in bytes.

    It reads Linux's high-water mark, so it misses no peak and does not slow `function`.
    """
    release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the mark
    initial_bytes = psutil.Process().memory_info().rss
    result = function()
    [peak_kib] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return result, 1024 * int(peak_kib) - initial_bytes


def measure_peak_memory[T](function: Callable[[], T]) -> tuple[T, int]:
    """Call `function`, and return the result and the peak memory in bytes.

    The peak is the larger of this process's growth in resident memory and the total resident
    memory of its child processes.
    """
    release_free_memory()
    process = psutil.Process()
    initial_bytes = process.memory_info().rss
    peak_bytes = 0
    stop_event = threading.Event()

    def poll_memory() -> None:
        nonlocal peak_bytes
        while not stop_event.wait(MEMORY_POLL_INTERVAL_SECONDS):
            try:
                child_bytes = sum(child.memory_info().rss for child in process.children())
            except psutil.Error:  # a child exited after it was listed
                continue
            peak_bytes = max(peak_bytes, process.memory_info().rss - initial_bytes, child_bytes)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        return function(), peak_bytes
    finally:
        stop_event.set()
        thread.join()


def create_parser(description: str) -> argparse.ArgumentParser:
    """Return an argument parser whose help shows `description` with its line breaks."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def add_selection_argument(
    parser: argparse.ArgumentParser,
    name: str,
    choices: Collection[str],
    default: Collection[str] | None = None,
) -> None:
    """Add to `parser` the positional argument `name`, which takes any number of `choices`.

    Without a value, the argument is `default`, or all of `choices` if that is None.
    """
    parser.add_argument(
        name,
        nargs="*",
        choices=list(choices),
        default=list(default or choices),
        help=f"default: {' '.join(default) if default else 'all'}",
    )


def format_duration(seconds: float) -> str:
    """Return `seconds` with three significant digits, in seconds or milliseconds."""
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def format_pass_count(checks: Collection[bool]) -> str:
    """Return how many of `checks` are true, as in "3 of 4"."""
    return f"{sum(checks)} of {len(checks)}"


def print_row(*cells: object) -> None:
    """Print `cells` as one row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*columns: str) -> None:
    """Print a blank line and the header of a Markdown table with `columns`."""
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def print_table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a Markdown table with the header `columns` and the body `rows`."""
    print_header(*columns)
    for row in rows:
        print_row(*row)
