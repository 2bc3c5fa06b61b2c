"""Compare `measure(method="lanczos")` with `matfree` under `jit`, on a tanh MLP and a tanh CNN.

    taskset -c 0 python -m benchmarks.matrix_free

The errors are against the exact spectrum, as root mean squares over seeds. They are relative for
the mean of s^2 and for the spread. The error of the CDF is its largest absolute error at all the
exact values, so both methods are scored on the same grid over the whole spectrum. The last column
is the fraction of the spectrum below `floor`, where `measure` extrapolates the CDF, or below the
smallest node of `matfree`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from matfree import decomp
from torch import Tensor, nn

import isometry as iso
import isometry.jax as isoj
import isometry.torch as isot
from benchmarks.harness import (
    add_selection_argument,
    create_parser,
    format_duration,
    print_header,
    print_row,
    time_call,
)
from benchmarks.models import build_tanh_cnn, build_tanh_mlp
from isometry.measurement.singular_values import DEFAULT_TOLERANCE

type Layers = list[list[jax.Array]]  # each layer's weight and bias

MLP_DEPTH = 4
MLP_WIDTH = 1536
CNN_CHANNELS = 48
CNN_IMAGE_SIZE = 8
LANCZOS_STEP_COUNT = 30
PROBE_COUNT = 8
SEED_COUNT = 8


class SpectrumEstimate(NamedTuple):
    """The estimated moments and `cdf` of s^2, which is resolved from `min_eigenvalue` upward."""

    log_mean: float
    spread: float
    cdf: Callable[[np.ndarray], np.ndarray]
    min_eigenvalue: float


def build_mlp_case() -> tuple[nn.Sequential, Tensor]:
    """Return an MLP that `init_` has given a spread of 1, and one example."""
    model = build_tanh_mlp(MLP_DEPTH, MLP_WIDTH)
    x = torch.randn(1, MLP_WIDTH)
    isot.init_(model, x, seed=0, spread=1.0)
    return model, x


def build_cnn_case() -> tuple[nn.Sequential, Tensor]:
    """Return an ill-conditioned CNN with weights of variance 1 / fan_in, and one image."""
    model = build_tanh_cnn(CNN_CHANNELS)
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return model, torch.randn(1, CNN_CHANNELS, CNN_IMAGE_SIZE, CNN_IMAGE_SIZE)


CASES = {"mlp": build_mlp_case, "cnn": build_cnn_case}


def apply_layers(layers: Layers, x: jax.Array) -> jax.Array:
    """Return the output of the MLP or the CNN with `layers` on the batch `x`."""
    for weight, bias in layers:
        if weight.ndim == 2:
            x = jnp.tanh(x @ weight.T + bias)
        else:
            x = jnp.tanh(jax.lax.conv(x, weight, (1, 1), "SAME") + bias[:, None, None])
    return x


@jax.jit
def compute_matfree_quadrature(
    layers: Layers, x: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the nodes and weights of a stochastic Lanczos quadrature for J^T J at `x`.

    J is the Jacobian of the model with `layers`. The probes are sampled with the PRNG key `key`.
    """
    _, jvp = jax.linearize(lambda flat: apply_layers(layers, flat.reshape(x.shape)), x.ravel())
    vjp = jax.linear_transpose(jvp, x.ravel())
    tridiagonalize = decomp.tridiag_sym(LANCZOS_STEP_COUNT)

    def compute_probe_quadrature(probe: jax.Array) -> tuple[jax.Array, jax.Array]:
        tridiagonal = tridiagonalize(lambda vector: vjp(jvp(vector))[0], probe)[1]
        nodes, eigenvectors = jnp.linalg.eigh(tridiagonal)
        return nodes, eigenvectors[0] ** 2 / PROBE_COUNT

    probes = jax.random.rademacher(key, (PROBE_COUNT, x.size), x.dtype) / x.size**0.5
    return jax.vmap(compute_probe_quadrature)(probes)


def estimate_with_matfree(layers: Layers, x: jax.Array, seed: int) -> SpectrumEstimate:
    """Return the estimate of `matfree`, with a CDF that interpolates the midpoints of its steps.

    That CDF starts at the origin, and is more accurate than the staircase itself.
    """
    quadrature = jax.device_get(compute_matfree_quadrature(layers, x, jax.random.key(seed)))
    nodes, weights = map(np.ravel, quadrature)
    mean = nodes @ weights
    spread = nodes**2 @ weights / mean**2 - 1
    order = np.argsort(nodes)
    knots = np.sqrt(np.r_[0, nodes[order].clip(0)])
    midpoints = np.r_[0, np.cumsum(weights[order]) - weights[order] / 2]

    def compute_cdf(eigenvalues: np.ndarray) -> np.ndarray:
        return np.interp(np.sqrt(eigenvalues), knots, midpoints, right=1)

    return SpectrumEstimate(np.log(mean), spread, compute_cdf, nodes.min())


def estimate_with_isometry(measure: Callable, tolerance: float, seed: int) -> SpectrumEstimate:
    spectrum = measure(method="lanczos", tolerance=tolerance, seed=seed)
    return SpectrumEstimate(
        spectrum.log_mean, spectrum.spread, spectrum.eigenvalues.cdf, spectrum.floor**2
    )


def compute_errors(estimate: SpectrumEstimate, exact: iso.Spectrum) -> tuple[float, ...]:
    """Return the errors of `estimate` against `exact`, in the order of the table's columns."""
    grid = exact.eigenvalues.values
    return (
        estimate.log_mean - exact.log_mean,
        estimate.spread / exact.spread - 1,
        np.abs(estimate.cdf(grid) - exact.eigenvalues.cdf(grid)).max(),
        exact.eigenvalues.cdf(estimate.min_eigenvalue),
    )


def create_estimators(
    model: nn.Sequential, x: Tensor, tolerances: list[float]
) -> dict[str, Callable[[int], SpectrumEstimate]]:
    """Return each method for `model` at `x` as a function of a seed. The first is the baseline."""
    layers = [
        [jnp.asarray(parameter.detach().numpy()) for parameter in layer.parameters()]
        for layer in model[::2]
    ]
    jax_x = jnp.asarray(x.numpy())
    baseline_name = f"matfree, {LANCZOS_STEP_COUNT} steps of {PROBE_COUNT} probes"
    estimators = {baseline_name: partial(estimate_with_matfree, layers, jax_x)}
    for framework, measure in (
        ("PyTorch", partial(isot.measure, model, x)),
        ("JAX", partial(isoj.measure, layers, jax_x, apply=apply_layers)),
    ):
        for tolerance in tolerances:
            name = f"{framework}, tolerance {tolerance}"
            estimators[name] = partial(estimate_with_isometry, measure, tolerance)
    return estimators


def compare_estimators(case: str, tolerances: list[float]) -> None:
    """Print the table for the model named `case`, with `measure` at each of `tolerances`."""
    torch.manual_seed(0)
    model, x = CASES[case]()
    exact = isot.measure(model, x, method="exact")
    print_header(case, "time", "speedup", "mean error", "spread error", "CDF error", "unresolved")
    baseline_seconds = None
    for name, estimator in create_estimators(model, x, tolerances).items():
        estimator(SEED_COUNT)  # a warm-up, on a seed that is not scored
        runs = [time_call(partial(estimator, seed)) for seed in range(SEED_COUNT)]
        seconds = float(np.median([run_seconds for run_seconds, _ in runs]))
        if baseline_seconds is None:
            baseline_seconds = seconds
        errors = [compute_errors(estimate, exact) for _, estimate in runs]
        mean_error, spread_error, cdf_error, unresolved = np.sqrt(np.square(errors).mean(axis=0))
        print_row(
            name,
            format_duration(seconds),
            f"{baseline_seconds / seconds:.2g}x",
            f"{mean_error:.2%}",
            f"{spread_error:.2%}",
            f"{cdf_error:.3f}",
            f"{unresolved:.0%}",
        )


def main() -> None:
    parser = create_parser(__doc__)
    add_selection_argument(parser, "cases", CASES)
    parser.add_argument("--tolerances", type=float, nargs="+", default=[DEFAULT_TOLERANCE, 0.001])
    arguments = parser.parse_args()
    for case in arguments.cases:
        compare_estimators(case, arguments.tolerances)


if __name__ == "__main__":
    main()
