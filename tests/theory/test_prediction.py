"""Infinite-width spectra, compared with closed forms, reference values and identities."""

import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mpmath
import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st
from pytest import approx
from scipy import stats

import isometry as iso
from isometry.free import system
from isometry.network.activations import ACTIVATION_NAMES

from support.laws import assert_law_identities, integrate_law

REFERENCE_SPECTRA = json.loads(Path(__file__).with_name("spectra.json").read_text())["spectra"]
DEPTHS = [2, 3, 8, 64, 1000]


@pytest.mark.parametrize("row", REFERENCE_SPECTRA, ids=lambda row: row["network"]["activation"])
def test_spectrum_matches_the_independent_solver(row):
    spectrum = iso.predict(iso.mlp(**row["network"]))
    log_values, pdf, cdf = np.array([list(point.values()) for point in row["points"]]).T
    assert spectrum.log_mean == approx(row["log_mean"], abs=1e-8)
    assert spectrum.spread == approx(row["spread"], rel=1e-8)
    np.testing.assert_allclose(spectrum.log_singular_values.pdf(log_values), pdf, rtol=1e-8)
    np.testing.assert_allclose(spectrum.log_singular_values.cdf(log_values), cdf, atol=1e-8, rtol=0)


def evaluate_parametric_law(formula, n):
    """Return the columns of `formula`(a, sin a, sin n a, sin (n + 1) a), computed in 30 digits.

    The angle a takes 199 evenly spaced values strictly between 0 and pi / (`n` + 1).
    """
    with mpmath.workdps(30):
        angles = [mpmath.pi * index / 200 / (n + 1) for index in range(1, 200)]
        rows = [formula(angle, *(mpmath.sin(k * angle) for k in (1, n, n + 1))) for angle in angles]
        return np.array(rows, float).T


@pytest.mark.parametrize("depth", DEPTHS)
def test_linear_gaussian_network_has_the_fuss_catalan_law(depth):
    def compute_point(angle, sin_1, sin_n, sin_next):
        half_density = sin_next * sin_1 / sin_n / mpmath.pi
        log_value = mpmath.log(sin_next ** (depth + 1) / (sin_1 * sin_n**depth)) / 2
        return log_value, 2 * half_density, (depth + 1) * angle / mpmath.pi - depth * half_density

    law = iso.predict(iso.mlp(depth, "linear", weights="gaussian")).log_singular_values
    log_values, pdf, sf = evaluate_parametric_law(compute_point, depth)
    np.testing.assert_allclose(law.pdf(log_values), pdf, rtol=1e-10)
    np.testing.assert_allclose(law.sf(log_values), sf, atol=1e-10, rtol=0)
    upper_edge = ((depth + 1) * math.log(depth + 1) - depth * math.log(depth)) / 2
    assert law.support() == (-math.inf, approx(upper_edge, abs=1e-10))


@pytest.mark.parametrize("depth", DEPTHS)
def test_orthogonal_relu_network_matches_its_closed_form(depth):
    def compute_point(angle, sin_1, sin_n, sin_next):
        v = sin_1 / sin_n * mpmath.expj(-depth * angle)  # m / (1 + m), where z = (1 + v)^L / v
        gain = (mpmath.mpf((2**0.5) ** 2) / 2) ** depth  # as a float, sigma_w^2 is not exactly 2
        return mpmath.log(gain * abs((1 + v) ** depth / v)) / 2, -2 / mpmath.pi * (v / (1 - v)).imag

    law = iso.predict(iso.mlp(depth, "relu", sigma_w=2**0.5)).log_singular_values
    log_values, pdf = evaluate_parametric_law(compute_point, depth - 1)
    np.testing.assert_allclose(law.pdf(log_values), pdf, rtol=1e-10)
    upper_edge = (depth * math.log(depth) - (depth - 1) * math.log(depth - 1)) / 2
    assert law.bands == [(-math.inf, approx(upper_edge, abs=1e-10))]
    assert law.atoms == {-math.inf: 0.5}


SCALES = st.floats(-3, 3).map(lambda exponent: 10**exponent) | st.floats(0.5, 2.5)
SHAPES = st.one_of(
    st.fixed_dictionaries({"depth": st.sampled_from([1, 2, 3, 8, 40])}),
    st.fixed_dictionaries({"widths": st.lists(st.integers(10, 1000), min_size=2, max_size=5)}),
    st.fixed_dictionaries({"depth": st.integers(1, 4), "residual": SCALES}),
)


@settings(max_examples=60)
@given(
    st.builds(
        lambda shape, **options: iso.mlp(**shape, **options),
        SHAPES,
        activation=st.sampled_from(ACTIVATION_NAMES),
        weights=st.sampled_from(["orthogonal", "gaussian"]),
        sigma_w=SCALES,
        sigma_b=st.just(0.0) | SCALES,
        dropout=st.sampled_from([0.0, 0.0, 0.3]),
    )
)
@example(iso.mlp(1, "gelu", input_variance=100.0))
@example(iso.mlp(2, "elu", sigma_w=2.6, sigma_b=0.7))
@example(iso.mlp(2000, "tanh", sigma_w=0.5))
@example(iso.mlp(10**6, "leaky_relu"))
@example(iso.mlp(3, "gelu_tanh", sigma_w=46.0, input_variance=50.0))
@example(iso.mlp(30, "linear", residual=0.989))
def test_any_network_has_a_valid_law(network):
    assert_law_identities(iso.predict(network).log_singular_values)


@pytest.mark.parametrize(
    "network",
    [
        iso.mlp(1, "tanh"),
        iso.mlp(2, "gelu", input_variance=100.0),
        iso.mlp(3, "leaky_relu(0.3)"),
        iso.mlp(4, "hard_tanh", input_variance=0.3),
        iso.mlp(300, "tanh", sigma_w=0.8, weights="gaussian"),
        iso.mlp(widths=[400, 800, 200, 600, 300]),
        iso.mlp(100, "tanh", residual=0.1),
        iso.mlp(3, "relu", residual=2.0),
    ],
)
def test_density_integrates_to_the_exact_moments(network):
    spectrum = iso.predict(network)

    def integrate_normalized_moment(order):
        return integrate_law(
            spectrum.log_singular_values, lambda x: np.exp(2 * x - spectrum.log_mean) ** order
        )

    moments = [integrate_normalized_moment(order) for order in range(4)]
    assert moments[:3] == approx([1, 1, 1 + spectrum.spread], rel=1e-6)
    third_moment = moments[3] * math.exp(3 * spectrum.log_mean)
    assert third_moment == approx(spectrum.eigenvalues.moment(3), rel=1e-6)


@pytest.fixture(scope="module")
def spectrum_with_atoms():
    return iso.predict(iso.mlp(4, "hard_tanh", sigma_w=1.05, input_variance=0.3))


def test_three_views_are_related_by_a_change_of_variable(spectrum_with_atoms):
    log_law = spectrum_with_atoms.log_singular_values
    value_law = spectrum_with_atoms.singular_values
    square_law = spectrum_with_atoms.eigenvalues
    values = np.array([[0.7, 0.1], [0.3, 2.0]])
    assert value_law.pdf(values) == approx(log_law.pdf(np.log(values)) / values)
    assert square_law.pdf(values**2) == approx(value_law.pdf(values) / (2 * values))
    assert square_law.cdf(values**2) == approx(log_law.cdf(np.log(values)))


def test_views_have_the_same_atoms(spectrum_with_atoms):
    log_law = spectrum_with_atoms.log_singular_values
    value_law = spectrum_with_atoms.singular_values
    assert list(value_law.atoms) == approx([0.0, 1.05**4])
    assert value_law.cdf([-1, 1.05**4]).tolist() == [0, 1]
    assert value_law.cdf(0) == log_law.cdf(-math.inf) == log_law.atoms[-math.inf]


def test_views_have_consistent_moments(spectrum_with_atoms):
    log_law = spectrum_with_atoms.log_singular_values
    square_law = spectrum_with_atoms.eigenvalues
    assert spectrum_with_atoms.singular_values.mean() == approx(integrate_law(log_law, np.exp))
    assert square_law.var() == approx(spectrum_with_atoms.spread * square_law.mean() ** 2)
    assert log_law.mean() == -math.inf


@pytest.mark.parametrize(
    ("view", "z"),
    [("singular_values", 0.5 + 0.2j), ("eigenvalues", 0.5 - 0.2j), ("eigenvalues", -3.0)],
)
def test_stieltjes_transform_matches_its_integral(spectrum_with_atoms, view, z):
    law = getattr(spectrum_with_atoms, view)
    assert law.stieltjes(z) == approx(integrate_law(law, lambda x: 1 / (x - z)), rel=1e-7)


def test_samples_follow_the_cdf():
    law = iso.predict(iso.mlp(3)).singular_values
    assert stats.kstest(law.rvs(500, 1), law.cdf).pvalue > 0.01


def test_failed_solve_raises_not_resolved(monkeypatch):
    monkeypatch.setattr(system, "solve_targets", lambda *arguments: 0)
    with pytest.raises(iso.NotResolved, match="did not converge"):
        iso.predict(iso.mlp(2)).singular_values.pdf(0.5)


@pytest.fixture(scope="module")
def elu_law():
    return iso.predict(iso.mlp(5, "elu")).singular_values


def test_concurrent_threads_get_identical_densities(elu_law):
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(elu_law.pdf, [np.linspace(0, 1.2, 300)] * 8)
    for densities in others:
        np.testing.assert_array_equal(densities, first)


def test_pickled_law_has_identical_densities(elu_law):
    values = np.linspace(0, 1.2, 300)
    expected = elu_law.pdf(values)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(elu_law)).pdf(values), expected)


def test_dead_network_has_a_zero_spectrum():
    network = iso.mlp(2, "hard_tanh", sigma_b=1e3, biases="rademacher")
    spectrum = iso.predict(network)
    assert spectrum.singular_values.atoms == {0.0: 1.0}
    assert iso.predict(network, 8).rank == 0
    assert iso.compare(spectrum, iso.simulate(network, 16, seed=0)).consistent


@pytest.mark.parametrize("width", [0, -3, 2.5, "wide", 10**7, True])
def test_invalid_width_is_rejected(width):
    with pytest.raises(iso.InvalidInput, match="width"):
        iso.predict(iso.mlp(3), width)


def test_width_is_rejected_for_a_network_with_positions():
    with pytest.raises(iso.InvalidInput, match="width=64"):
        iso.predict(iso.cnn(2), width=64)


@pytest.mark.parametrize(
    ("kind", "activation", "tolerance"),
    [
        ("smooth", "tanh", 2e-3),
        ("smooth", "erf", 2e-3),
        ("hard_tanh", "hard_tanh", 2e-3),
        ("residual", "relu", 1e-5),
    ],
)
def test_million_layers_reach_the_deep_limit(kind, activation, tolerance):
    network = iso.critical(activation, 10**6, spread=0.8, residual=kind == "residual", width=np.inf)
    spectrum = iso.predict(network)
    assert iso.compare(spectrum, iso.deep_limit(kind, 0.8)).wasserstein < tolerance
    other_kind = "smooth" if kind == "hard_tanh" else "hard_tanh"
    assert iso.compare(spectrum, iso.deep_limit(other_kind, 0.8)).wasserstein > 0.05
