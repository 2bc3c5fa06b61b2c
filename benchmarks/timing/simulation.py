"""Timing cases for simulation, against NumPy's QR, matrix product and SVD on the same threads."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.stats import special_ortho_group

import isometry as iso
from benchmarks.timing.case import TimingCase, get_reported_error


def simulate_with_numpy(network: iso.Network, width: int, trial_count: int) -> None:
    """Sample `trial_count` Jacobians of `network` at `width` as dense products, and run SVDs.

    This is the direct implementation. In a deep network, its small values are rounding noise.
    """
    rng = np.random.default_rng(0)
    activation = network.activation
    for _ in range(trial_count):
        signal = rng.standard_normal(width) * network.input_variance**0.5
        jacobian = None
        for _ in range(network.depth):
            weights = rng.standard_normal((width, width))
            if network.weights == "orthogonal":
                weights, triangular_factor = np.linalg.qr(weights)
                weights *= network.sigma_w * np.sign(np.diagonal(triangular_factor))
            else:
                weights *= network.sigma_w / width**0.5
            preactivation = weights @ signal + network.sigma_b * rng.standard_normal(width)
            signal = activation(preactivation)
            weights *= activation.compute_derivative(preactivation)[:, None]
            jacobian = weights if jacobian is None else weights @ jacobian
        np.linalg.svdvals(jacobian)


def estimate_log_values_with_qr(factors: np.ndarray) -> np.ndarray:
    """Return estimates of ln s for the product of `factors`, by one QR decomposition per factor.

    This is the standard algorithm for Lyapunov exponents.
    """
    basis = np.eye(len(factors[0]))
    log_values = 0.0
    for factor in factors:
        basis, triangular_factor = np.linalg.qr(factor @ basis)
        log_values += np.log(np.abs(np.diagonal(triangular_factor)))
    return log_values


def compute_orthogonality_error(matrix: np.ndarray, _baseline_matrix: np.ndarray) -> float:
    """Return the largest entry of |Q^T Q - I|, where Q is `matrix`."""
    return np.abs(matrix.T @ matrix - np.eye(len(matrix))).max()


def create_simulation_case(
    name: str, network: iso.Network, width: int, trial_count: int = 1
) -> TimingCase:
    label = f"simulate, {name}, depth {network.depth:,}, width {width:,}"
    if trial_count > 1:
        label += f", {trial_count} trials"
    return TimingCase(
        label,
        partial(iso.simulate, network, width, trial_count, seed=0),
        "NumPy",
        partial(simulate_with_numpy, network, width, trial_count),
        get_reported_error,
    )


def create_product_case(factors: np.ndarray) -> TimingCase:
    """Return a case for the product of `factors`, whose error is that of the log determinant."""
    factor_count, size, _ = factors.shape
    log_determinant = np.linalg.slogdet(factors).logabsdet.sum()
    return TimingCase(
        f"product_spectrum, {factor_count:,} of {size} x {size}",
        partial(iso.product_spectrum, factors),
        "a QR at each step",
        partial(estimate_log_values_with_qr, factors),
        lambda spectrum, _: abs(spectrum.trials[0].sum() - log_determinant),
    )


def list_network_cases() -> Iterator[TimingCase]:
    critical_network = iso.critical("tanh", 16)
    yield create_simulation_case("critical tanh", critical_network, 1024)
    yield create_simulation_case("critical erf", iso.critical("erf", 16), 1000)
    yield create_simulation_case("critical tanh", critical_network, 128, trial_count=100)
    yield create_simulation_case("critical tanh", iso.critical("tanh", 4), 2560)
    yield create_simulation_case("critical tanh", iso.critical("tanh", 1000), 128)
    for name, network in {
        "orthogonal ReLU": iso.mlp(64, "relu", sigma_w=2**0.5),
        "Gaussian linear": iso.mlp(64, "linear", weights="gaussian"),
        "Gaussian tanh": iso.mlp(64, weights="gaussian"),
        "Gaussian ReLU": iso.mlp(64, "relu", weights="gaussian", sigma_w=2**0.5),
    }.items():
        yield create_simulation_case(name, network, 512)
    yield TimingCase(
        "simulate, 50 residual layers, width 256",
        partial(iso.simulate, iso.mlp(50, residual=0.2), 256, seed=0),
    )


def list_matrix_cases() -> Iterator[TimingCase]:
    for size in (200, 2048):
        yield TimingCase(
            f"haar({size})",
            partial(iso.haar, size, seed=0),
            "SciPy",
            partial(special_ortho_group.rvs, size),
            compute_orthogonality_error,
        )
    rng = np.random.default_rng(2)
    matrix = rng.standard_normal((1024, 1024))
    yield TimingCase(
        "haar_rotate, 1,024",
        partial(iso.haar_rotate, matrix),
        "SciPy",
        lambda: special_ortho_group.rvs(1024) @ matrix,
    )
    for factor_count, size in ((100, 24), (1000, 128), (100, 400)):
        yield create_product_case(rng.standard_normal((factor_count, size, size)))


def list_comparison_cases() -> Iterator[TimingCase]:
    network = iso.critical("tanh", 16)
    width = 256
    for trial_count in (8, 80):
        prediction = iso.predict(network)
        sample = iso.simulate(network, width, trial_count, seed=0)
        yield TimingCase(
            f"compare, {width * trial_count:,} values", partial(iso.compare, prediction, sample)
        )
    yield TimingCase("converge, widths 32 to 512", partial(iso.converge, iso.mlp(4), seed=0))


def list_cases() -> Iterator[TimingCase]:
    yield from list_network_cases()
    yield from list_matrix_cases()
    yield from list_comparison_cases()
