"""Timing cases for the command line. Each call runs a new process."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks.timing.case import TimingCase

COLD_CACHE_COMMAND_LINE = "predict --depth 32 --critical"  # also timed with an empty Numba cache
COMMAND_LINES = [
    "--help",
    COLD_CACHE_COMMAND_LINE,
    "predict --depth 100000 --activation silu --sigma-w 1.3 --json",
    "simulate --depth 8 --width 256",
    "simulate --depth 8 --width 2560 --activation erf",
    "verify --depth 32 --critical --width 512 --plot {directory}/spectrum.png",
    "verify --depth 320 --critical --activation arctan",
    "converge --depth 4",
    "converge --depth 40 --critical",
    "critical --depth 1000 --activation gelu",
    "critical --depth 10000 --residual auto",
    "phase --plot {directory}/phase.png",
    "phase --activation elu --points 600",
    "predict --depth 100 --activation relu --sigma-w 1.414 --width 128",
    "predict --depth 1000 --activation relu --sigma-w 1.414 --width 12800",
    "predict --design transformer --depth 12 --width 768 --tokens 256 --causal",
    "predict --design transformer --depth 120 --width 7680 --tokens 2560 --causal",
    "propagate --design cnn --depth 100 --pixels 32,32 --weights gaussian",
    "diagnose resnet18",
    "init resnet18 --output {directory}/new.safetensors",
    "diagnose torch.nn:Tanh --input-shape 8,64",
    "diagnose torch.nn:GELU --input-shape 80,640",
]


def run_command(command_line: str, use_cold_cache: bool = False) -> None:
    """Run `command_line`, with a temporary directory substituted for "{directory}".

    With `use_cold_cache`, Numba's cache is empty, as on the first run after installation.
    """
    with tempfile.TemporaryDirectory() as directory:
        environment = dict(os.environ)
        if use_cold_cache:
            environment["NUMBA_CACHE_DIR"] = directory
        arguments = [word.format(directory=directory) for word in command_line.split()]
        command = [sys.executable, "-m", "isometry", *arguments]
        subprocess.run(command, check=True, capture_output=True, env=environment)


def list_cases() -> Iterator[TimingCase]:
    for command_line in COMMAND_LINES:
        name = command_line.replace("{directory}/", "")
        yield TimingCase(f"`{name}`", partial(run_command, command_line))
    yield TimingCase(
        f"`{COLD_CACHE_COMMAND_LINE}`, first run",
        partial(run_command, COLD_CACHE_COMMAND_LINE, use_cold_cache=True),
    )
