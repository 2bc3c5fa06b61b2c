import math
import tracemalloc
from functools import cache

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import isometry as iso
from isometry.linalg import product
from isometry.linalg.backend import create_jax_backend
from isometry.linalg.product import AccurateProduct
from isometry.simulation.jacobians import StreamedJacobian
from isometry.simulation.rules import simulate_layers
from isometry.simulation.state import ForwardState, sample_input
from isometry.simulation.trial import Trial

from support.exact_products import compute_exact_log_singular_values

SIZE = 8


def create_hard_products():
    rng = np.random.default_rng(0)

    def sample_normal(rows=SIZE, columns=SIZE):
        return rng.standard_normal((rows, columns))

    def sample_diagonal(decades):
        return np.diag(10 ** rng.uniform(-decades, 0, SIZE))

    def sample_haar():
        return iso.haar(SIZE, seed=rng)

    ill_conditioned = iso.haar(SIZE, seed=1) @ sample_diagonal(5) @ iso.haar(SIZE, seed=2)
    rank_two = np.add.outer(np.arange(SIZE), np.arange(SIZE) ** 2.0)
    return {
        "100 decades": [sample_normal() for _ in range(150)],
        "beyond the range of a float": [sample_normal(4, 4) for _ in range(2000)],
        "masks": [(rng.random((SIZE, 1)) < 0.8) * sample_haar() for _ in range(30)],
        "graded on both sides": [
            sample_diagonal(30) @ sample_normal() @ sample_diagonal(30) for _ in range(4)
        ],
        "diagonals": [
            matrix
            for _ in range(4)
            for matrix in (sample_diagonal(40), sample_diagonal(9), sample_haar())
        ],
        "bottleneck": [sample_normal(3, SIZE), sample_normal(SIZE, 3)]
        + [sample_normal() for _ in range(30)],
        "triangular": [np.triu(sample_normal()) for _ in range(40)],
        "canceling": [ill_conditioned, np.linalg.inv(ill_conditioned)],
        "rank two": [sample_normal(), rank_two, sample_normal()],
        "disjoint masks": [np.diag([1.0, 0.0]), np.diag([0.0, 1.0])],
        "zero": [sample_normal(), 0 * sample_normal(), sample_normal(4, SIZE)],
        "huge": [1e200 * sample_normal() for _ in range(4)],
    }


HARD_PRODUCTS = create_hard_products()


@cache
def compute_expected_log_values(name):
    matrices = HARD_PRODUCTS[name]
    return compute_exact_log_singular_values(matrices, 1300 if len(matrices) > 1000 else 400)


@pytest.mark.parametrize("name", HARD_PRODUCTS)
def test_hard_product_matches_mpmath(name):
    actual = iso.product_spectrum(iter(HARD_PRODUCTS[name]))
    expected = compute_expected_log_values(name)
    np.testing.assert_allclose(actual.log_singular_values.values, expected, atol=1e-8, rtol=0)
    assert actual.error < 1e-8


def test_standard_svd_fails_on_a_product_spanning_100_decades():
    expected = compute_expected_log_values("100 decades")
    assert np.ptp(expected) > 100 * math.log(10)
    matrix = np.eye(SIZE)
    for factor in HARD_PRODUCTS["100 decades"]:
        matrix = factor @ matrix
    assert np.abs(np.sort(np.log(np.linalg.svdvals(matrix) + 1e-300)) - expected).max() > 100


@settings(max_examples=25)
@given(st.lists(st.integers(1, 7), min_size=2, max_size=25), st.integers(0, 12))
def test_rectangular_factors_match_mpmath(widths, decades):
    rng = np.random.default_rng(0)
    matrices = [
        10 ** rng.uniform(-decades, 0, (rows, 1)) * rng.standard_normal((rows, columns))
        for rows, columns in zip(widths[1:], widths, strict=False)
    ]
    actual = iso.product_spectrum(matrices).log_singular_values.values
    expected = compute_exact_log_singular_values(matrices, digits=400)
    np.testing.assert_allclose(actual, expected, atol=1e-8, rtol=0)


class RecordingProduct:
    """A `MatrixProduct` that records its factors as arbitrary-precision matrices."""

    def __init__(self, size):
        self.factors = [np.eye(size)]

    def multiply_orthogonal(self, apply, rows, log_gain=0.0):
        self.multiply_matrix(apply(np.eye(len(self.factors[-1]))), log_gain)

    def scale_rows(self, log_magnitudes, signs=1.0, is_free=True):
        self.factors.append(np.diag(signs * np.array(list(map(mpmath.exp, log_magnitudes)))))

    def multiply_matrix(self, matrix, log_gain=0.0):
        self.factors.append(matrix * mpmath.exp(log_gain))


@pytest.mark.parametrize(
    ("network", "digits"),
    [
        (iso.mlp(60, "tanh", sigma_w=3.0), 500),
        (iso.mlp(2, "erf", sigma_w=25.0, dropout=0.1), 3000),
        (iso.mlp(150, "leaky_relu(0.5)", weights="gaussian"), 300),
        (iso.mlp(6, "relu", sigma_b=0.3), 60),
        (iso.mlp(20, "gelu", residual=2.0, norm="rms"), 100),
    ],
)
def test_simulated_jacobian_matches_mpmath(network, digits):
    trial = Trial(np.random.SeedSequence(5, spawn_key=(0,)), width_scale=10)
    recorder = RecordingProduct(10)
    jacobian = StreamedJacobian(recorder, trial.backend)
    state = ForwardState(network, trial, sample_input(network, trial), jacobian)
    simulate_layers(network.layers, state)
    actual = iso.simulate(network, width=10, seed=5).log_singular_values.values
    expected = compute_exact_log_singular_values(recorder.factors, digits)
    np.testing.assert_allclose(actual, expected, atol=1e-8, rtol=0)


@pytest.fixture(scope="module")
def wide_factors():
    return np.random.default_rng(1).standard_normal((40, 160, 160))


@pytest.fixture(scope="module")
def wide_log_values(wide_factors):
    return iso.product_spectrum(wide_factors).log_singular_values.values


def test_wide_product_preserves_its_determinant(wide_factors, wide_log_values):
    expected = np.linalg.slogdet(wide_factors).logabsdet.sum()
    assert wide_log_values.sum() == pytest.approx(expected, abs=1e-8)


def test_wide_product_has_the_spectrum_of_its_transpose(wide_factors, wide_log_values):
    transposed = iso.product_spectrum(wide_factors[::-1].mT).log_singular_values.values
    np.testing.assert_allclose(wide_log_values, transposed, atol=1e-8, rtol=0)


def test_outlier_along_the_signal_stays_accurate_at_depth(monkeypatch):
    network = iso.critical("tanh", 1500)
    [actual] = iso.simulate(network, 48, seed=0).trials
    monkeypatch.setattr(product, "_MAX_DIAGONAL_LOG_CONDITION", -1.0)  # a QR at every layer
    [expected] = iso.simulate(network, 48, seed=0).trials
    assert expected[0] < -18
    np.testing.assert_allclose(actual, expected, atol=1e-8, rtol=0)


def test_well_conditioned_product_needs_no_qr(monkeypatch):
    monkeypatch.setattr(product, "compute_stable_qr", None)
    assert iso.simulate(iso.critical("tanh", 32, spread=0.3), 64, seed=0).spread < 1


def measure_peak_bytes(depth):
    tracemalloc.start()
    try:
        iso.simulate(iso.mlp(depth, weights="gaussian"), 48, seed=0)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_depth():
    shallow_peak = measure_peak_bytes(depth=50)
    assert measure_peak_bytes(depth=400) < 1.5 * shallow_peak


def test_error_is_infinite_for_numerically_singular_factors():
    assert iso.product_spectrum([np.eye(10) + 30 * np.eye(10, k=1)] * 20).error == math.inf


@pytest.mark.parametrize("count", [5, 10, 50])
def test_error_bounds_the_effect_of_cancellation(count):
    matrix, inverse = np.array([[2.0, 1], [1, 1]]), np.array([[1.0, -1], [-1, 2]])
    spectrum = iso.product_spectrum([matrix] * count + [inverse] * count)
    assert np.abs(spectrum.trials[0]).max() < spectrum.error


def test_product_on_jax_arrays_matches_mpmath():
    jax = pytest.importorskip("jax")
    factors = np.random.default_rng(0).standard_normal((2, 3, 3))
    diagonal = np.array([1, 1e-12, 0])
    with jax.enable_x64(True):
        backend = create_jax_backend(np.random.default_rng(0), jax.numpy.linalg.svdvals)
        product = AccurateProduct(3, backend)
        product.multiply_matrix(backend.from_numpy(factors[0]))
        product.scale_rows(np.r_[np.log(diagonal[:2]), -np.inf], is_free=False)
        product.multiply_matrix(backend.from_numpy(factors[1]))
        actual = product.compute_log_singular_values()
    expected = compute_exact_log_singular_values([factors[0], np.diag(diagonal), factors[1]], 60)
    np.testing.assert_allclose(actual[1:], expected[1:], atol=1e-8, rtol=0)
