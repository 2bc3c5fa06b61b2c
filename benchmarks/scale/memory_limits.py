"""Measure the peak memory of `diagnose` and `measure` under `memory=`.

    python -m benchmarks.scale.memory_limits

Each call runs in a new process, and its memory is the peak growth of that process.
"""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
from torch import Tensor, nn

import isometry as iso
import isometry.torch as isot
from benchmarks.harness import MIB, create_parser, measure_memory_growth, print_header, print_row
from benchmarks.models import CNN_CHANNELS, build_tanh_cnn
from benchmarks.scale.cases import CASES

type ModelBuilder = Callable[[], tuple[nn.Module, Tensor]]


def build_encoder_layer(batch_size: int, token_count: int) -> tuple[nn.Module, Tensor]:
    model = nn.TransformerEncoderLayer(32, 8, 64, dropout=0.0, batch_first=True)
    return model, torch.randn(batch_size, token_count, 32)


def build_cnn(batch_size: int, image_size: int) -> tuple[nn.Module, Tensor]:
    return build_tanh_cnn(), torch.randn(batch_size, CNN_CHANNELS, image_size, image_size)


# Each row has a function of isometry.torch, a label, a model builder, and `memory=` in MiB.
MEMORY_LIMIT_CASES = (
    ("diagnose", "GPT-2, 7M, 16 x 512", CASES["gpt2-7M-1x512"]._replace(batch_size=16).build, 1024),
    ("diagnose", "Llama, 100M, 4 x 512", CASES["llama-100M-4x512"].build, 1024),
    ("diagnose", "Llama, 100M, 4 x 512", CASES["llama-100M-4x512"].build, 128),
    ("diagnose", "Encoder layer, 2 x 4,096", partial(build_encoder_layer, 2, 4096), 256),
    ("diagnose", "CNN, 256 x 64 x 64", partial(build_cnn, 256, 64), 256),
    ("measure", "Encoder layer, 1 x 2,048", partial(build_encoder_layer, 1, 2048), 128),
    ("measure", "Encoder layer, 1 x 48", partial(build_encoder_layer, 1, 48), 128),
    ("measure", "CNN, 1 x 64 x 64", partial(build_cnn, 1, 64), 128),
)


def measure_call(function_name: str, build_model: ModelBuilder, memory: int) -> tuple[str, int]:
    """Return the outcome and the peak bytes of one call under the limit `memory`."""
    function = getattr(isot, function_name)
    function(*build_encoder_layer(2, 4))  # loads the libraries
    model, x = build_model()

    def get_outcome() -> str:
        try:
            function(model, x, memory=memory)
        except iso.InvalidInput:
            return "Refused"
        return "Completed"

    return measure_memory_growth(get_outcome)


def main() -> None:
    create_parser(__doc__).parse_args()
    print_header("call", "model and batch", "`memory=`, MiB", "used, MiB", "outcome")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for function_name, label, build_model, limit_mib in MEMORY_LIMIT_CASES:
            future = pool.submit(measure_call, function_name, build_model, limit_mib * MIB)
            outcome, peak_bytes = future.result()
            print_row(f"`{function_name}`", label, limit_mib, peak_bytes // MIB, outcome)


if __name__ == "__main__":
    main()
