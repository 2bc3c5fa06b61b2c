"""Timing cases for PyTorch and JAX models, against autograd, built-in initializers and LSUV."""

import copy
import itertools
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from lsuv import lsuv_with_singlebatch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import isometry as iso
import isometry.jax as isoj
import isometry.torch as isot
from benchmarks.models import (
    CNN_CHANNELS,
    build_tanh_cnn,
    build_tanh_mlp,
    compute_orthogonality_error,
    compute_svd_with_jacrev,
)
from benchmarks.scale.jax_usage import build_transformer as build_flax_transformer
from benchmarks.timing.case import TimingCase, get_reported_error
from isometry.torch.cpu_matmul import wrap_cpu_matrix

ROWS_PER_CHUNK = 1024  # bounds the memory of the Gram matrix's blocks
MAX_LSUV_DEPTH = 100  # LSUV's time is quadratic in the depth


def build_kaiming_cnn(image_size: int) -> tuple[nn.Module, Tensor]:
    """Return a tanh CNN with weights of variance 1 / fan_in, and one image of `image_size`."""
    model = build_tanh_cnn()
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return model, torch.randn(1, CNN_CHANNELS, image_size, image_size)


def build_conv_batch_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int
) -> list[nn.Module]:
    padding = kernel_size // 2
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels)]


class BasicBlock(nn.Module):
    """A ResNet block of two convolutions. Doubling the channels halves the resolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.branch = nn.Sequential(
            *build_conv_batch_norm(in_channels, out_channels, 3, stride),
            nn.ReLU(),
            *build_conv_batch_norm(out_channels, out_channels, 3, 1),
        )
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.extend(build_conv_batch_norm(in_channels, out_channels, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


def build_resnet18() -> nn.Module:
    channel_counts = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *build_conv_batch_norm(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *itertools.starmap(BasicBlock, itertools.pairwise(channel_counts)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )


def compute_svd_with_autograd(model: nn.Module, x: Tensor) -> Tensor:
    """Return the singular values of `model`'s Jacobian at `x`, by one backward pass per row."""
    jacobian = torch.autograd.functional.jacobian(model, x)
    return torch.linalg.svdvals(jacobian.reshape(-1, x.numel()))


@torch.no_grad()
def compute_exact_moments(model: nn.Module, x: Tensor) -> tuple[float, float]:
    """Return the `log_mean` and `spread` of the dense Jacobian of `model` at `x`.

    The moments are Frobenius norms of J and J J^T. An SVD would make this baseline slower.
    """
    jacobian = torch.func.jacrev(model, chunk_size=256)(x).reshape(-1, x.numel())
    chunks = jacobian.split(ROWS_PER_CHUNK)
    first_moment = sum(float(chunk.double().square().sum()) for chunk in chunks) / len(jacobian)
    second_moment = 0.0
    for left, right in itertools.combinations_with_replacement(chunks, 2):
        multiplicity = 1 if left is right else 2  # J J^T is symmetric
        squared_norm = float((left @ right.T).double().square().sum())
        second_moment += multiplicity * squared_norm / len(jacobian)
    return np.log(first_moment), second_moment / first_moment**2 - 1


def compute_moment_error(spectrum: iso.Spectrum, expected: tuple[float, float]) -> float:
    """Return the larger relative error of `spectrum`'s mean and spread against `expected`.

    Raises:
        AssertionError: If an error exceeds the error bar that `spectrum` reports.
    """
    expected_log_mean, expected_spread = expected
    log_mean_error = abs(spectrum.log_mean - expected_log_mean)
    spread_error = abs(spectrum.spread - expected_spread)
    if log_mean_error > spectrum.log_mean_error or spread_error > spectrum.spread_error:
        raise AssertionError(
            f"the errors of log_mean and spread, {log_mean_error:.3g} and {spread_error:.3g}, must "
            f"be within their error bars, {spectrum.log_mean_error:.3g} and "
            f"{spectrum.spread_error:.3g}"
        )
    return max(log_mean_error, spread_error / expected_spread)


@torch.no_grad()
def run_dense_kernels(model: nn.Sequential) -> np.ndarray:
    """Run only the matrix products and the decomposition of an exact `measure` of an MLP."""
    rows = torch.eye(model[-2].out_features)
    for layer in reversed(model[::2]):
        rows = rows.mm(wrap_cpu_matrix(layer.weight.detach()))
    matrix = rows.numpy().astype(float)
    return np.linalg.eigvalsh(matrix @ matrix.T)


def compute_transformer_svd(model: nn.Module, x: Tensor) -> np.ndarray:
    """Return the singular values by `jacrev`, with the attention kernel that supports `vmap`."""
    with sdpa_kernel(SDPBackend.MATH):
        return compute_svd_with_jacrev(model, x).detach().numpy()


def list_transformer_measure_cases() -> Iterator[TimingCase]:
    """Yield exact `measure` on 4 pre-norm blocks of width 64 and 16 tokens, in both frameworks."""
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 256, **options) for _ in range(4)))
    x = torch.randn(1, 16, 64)
    yield TimingCase(
        "measure, transformer of 1,024",
        partial(isot.measure, model, x),
        "jacrev",
        partial(compute_transformer_svd, model, x),
        compute_spectrum_error,
    )
    flax_model, flax_x = build_flax_transformer(width=64, depth=4, batch_size=1)
    flax_x = flax_x[:, :16]

    def compute_flax_svd(x: jax.Array) -> jax.Array:
        return jnp.linalg.svdvals(jax.jacrev(flax_model)(x).reshape(x.size, x.size))

    for name, baseline in {"jacrev": compute_flax_svd, "jit": jax.jit(compute_flax_svd)}.items():
        baseline(flax_x)  # compiles the baseline
        yield TimingCase(
            "JAX measure, transformer of 1,024",
            partial(isoj.measure, flax_model, flax_x),
            name,
            lambda baseline=baseline: np.asarray(baseline(flax_x)),
            compute_spectrum_error,
        )


def compute_spectrum_error(spectrum: iso.Spectrum, expected: np.ndarray) -> float:
    """Return the largest error in `spectrum`, relative to the largest of `expected`.

    The singular values in `expected` are in descending order.
    """
    return np.abs(spectrum.singular_values.values[::-1] - expected).max() / expected[0]


def list_exact_measure_cases() -> Iterator[TimingCase]:
    model = build_tanh_mlp(20, 1024)
    x = torch.randn(1, 1024)
    isot.init_(model, x, seed=0, spread=1.0)
    expected = compute_svd_with_jacrev(copy.deepcopy(model).double(), x.double()).numpy()
    baselines = {"jacrev": compute_svd_with_jacrev, "jacobian": compute_svd_with_autograd}
    for thread_count in sorted({1, torch.get_num_threads()}):  # ends at the original count
        torch.set_num_threads(thread_count)
        with threadpool_limits(thread_count):
            for baseline_name, baseline in baselines.items():
                yield TimingCase(
                    f"measure, tanh 20 x 1,024, {thread_count} thread(s)",
                    partial(isot.measure, model, x),
                    baseline_name,
                    partial(baseline, model, x),
                    lambda spectrum, _: compute_spectrum_error(spectrum, expected),
                )
    yield TimingCase(
        "measure, tanh 20 x 1,024",
        partial(isot.measure, model, x),
        "its own kernels",
        partial(run_dense_kernels, model),
    )
    yield TimingCase(
        "measure, vanishing 20 x 1,024, accurate product",
        partial(isot.measure, build_tanh_mlp(20, 1024), x),
        compute_error=get_reported_error,
    )


def list_analysis_cases() -> Iterator[TimingCase]:
    """Yield the cases of batched and matrix-free `measure`, `describe`, `diagnose` and monitors."""
    mlp = build_tanh_mlp(10, 64)
    batch = torch.randn(64, 64)
    isot.init_(mlp, batch, seed=0, spread=0.5)
    yield TimingCase(
        "measure, 10 x 64, batch 64",
        partial(isot.measure, mlp, batch),
        "jacrev",
        lambda: [compute_svd_with_jacrev(mlp, example) for example in batch],
    )
    cnn, image = build_kaiming_cnn(32)
    yield TimingCase(
        "measure, CNN of 16,384",
        partial(isot.measure, cnn, image),
        "whole Jacobian",
        partial(compute_exact_moments, cnn, image),
        compute_moment_error,
    )
    yield TimingCase(
        "measure, CNN of 262,144",
        partial(isot.measure, *build_kaiming_cnn(128)),
        compute_error=lambda spectrum, _: spectrum.spread_error / spectrum.spread,
    )
    for depth, width in ((20, 100), (200, 100), (20, 1024)):
        yield TimingCase(
            f"describe, {depth} x {width:,}",
            partial(isot.describe, build_tanh_mlp(depth, width), torch.randn(1, width)),
        )
    for batch_size in (1, 10):
        yield TimingCase(
            f"diagnose, ResNet-18, {batch_size} x 224 x 224",
            partial(isot.diagnose, build_resnet18(), torch.randn(batch_size, 3, 224, 224)),
        )
    for depth in (10, 100):
        monitor = isot.monitor(build_tanh_mlp(depth, 64), batch, every=1)
        yield TimingCase(f"monitor, {depth} x 64", monitor)


def list_initialization_cases() -> Iterator[TimingCase]:
    for depth, width in ((100, 128), (1000, 128), (10, 1280)):
        model = build_tanh_mlp(depth, width)
        x = torch.randn(128, width)
        run_lsuv = partial(
            lsuv_with_singlebatch,
            copy.deepcopy(model),
            x,
            device=torch.device("cpu"),
            verbose=False,
        )
        yield TimingCase(
            f"init_, {depth:,} x {width:,}",
            partial(isot.init_, model, x, seed=0),
            "lsuv",
            run_lsuv if depth <= MAX_LSUV_DEPTH else None,
            lambda report, _: abs(report.spread / report.plan.spread - 1),
        )
    for size in (16, 128, 256, 512, 2048):
        tensor = torch.empty(size, size)
        yield TimingCase(
            f"orthogonal_, {size:,} x {size:,}",
            partial(isot.orthogonal_, tensor),
            "PyTorch",
            partial(nn.init.orthogonal_, tensor.clone()),
            lambda matrix, _: compute_orthogonality_error(matrix),
        )
    yield TimingCase(
        "delta_orthogonal_, 256 x 256 x 3 x 3",
        partial(isot.delta_orthogonal_, torch.empty(256, 256, 3, 3)),
    )
    yield TimingCase("gain", partial(isot.gain, nn.Mish()))


def list_jax_model_cases(depth: int, width: int, rngs: nnx.Rngs) -> Iterator[TimingCase]:
    """Yield the cases for a Flax NNX tanh MLP of `depth` layers of size `width`.

    `rngs` supplies the PRNG keys for the weights and the input.
    """
    layers = []
    for _ in range(depth):
        layers += [nnx.Linear(width, width, rngs=rngs), jnp.tanh]
    model = nnx.Sequential(*layers)
    x = jax.random.normal(rngs(), (1, width))
    label = f"{depth} x {width:,}"
    yield TimingCase(f"JAX describe, {label}", partial(isoj.describe, model, x))
    yield TimingCase(f"JAX diagnose, {label}", partial(isoj.diagnose, model, x))
    yield TimingCase(f"JAX monitor, {label}", isoj.monitor(model, x, every=1))
    yield TimingCase(f"JAX init_, {label}", partial(isoj.init_, model, x, seed=0, spread=1.0))
    isoj.init_(model, x, seed=0, spread=1.0)  # --only may have skipped the previous case
    yield TimingCase(
        f"JAX measure, {label}",
        partial(isoj.measure, model, x),
        "jacrev",
        lambda: np.asarray(jnp.linalg.svdvals(jax.jacrev(model)(x[0]))),
        compute_spectrum_error,
    )


def list_jax_initializer_cases(key: jax.Array) -> Iterator[TimingCase]:
    sample_matrix = jax.jit(partial(isoj.orthogonal(), shape=(2048, 2048)))
    sample_baseline_matrix = jax.jit(partial(jax.nn.initializers.orthogonal(), shape=(2048, 2048)))
    sample_baseline_matrix(key)  # compiles the baseline
    yield TimingCase(
        "JAX orthogonal, 2,048, jit",
        lambda: sample_matrix(key).block_until_ready(),
        "JAX",
        lambda: sample_baseline_matrix(key).block_until_ready(),
    )
    kernel_shape = (3, 3, 256, 256)
    yield TimingCase(
        "JAX delta_orthogonal, 3 x 3 x 256 x 256",
        lambda: isoj.delta_orthogonal()(key, kernel_shape).block_until_ready(),
        "JAX",
        lambda: jax.nn.initializers.delta_orthogonal()(key, kernel_shape).block_until_ready(),
    )
    yield TimingCase("JAX gain", partial(isoj.gain, jax.nn.mish))


def list_cases() -> Iterator[TimingCase]:
    torch.manual_seed(0)
    yield from list_exact_measure_cases()
    yield from list_transformer_measure_cases()
    yield from list_analysis_cases()
    yield from list_initialization_cases()
    rngs = nnx.Rngs(0)
    for depth, width in ((10, 64), (20, 1024)):
        yield from list_jax_model_cases(depth, width, rngs)
    yield from list_jax_initializer_cases(rngs())
