"""Predictions at a finite width, compared with closed forms and with simulations."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from pytest import approx
from scipy import special

import isometry as iso


def test_deep_gaussian_product_has_newmans_lyapunov_exponents():
    width, depth = 16, 30_000
    spectrum = iso.predict(iso.mlp(depth, "linear", weights="gaussian"), width)
    half_indices = np.arange(1, width + 1) / 2
    exponents = (math.log(2 / width) + special.digamma(half_indices)) / 2
    assert spectrum.typical / depth == approx(exponents, abs=0.005)
    assert spectrum.scatter**2 / depth == approx(special.polygamma(1, half_indices) / 4, rel=0.05)


def test_deep_relu_network_has_the_hanin_nica_variance():
    """If the depth is far above the width, |J u|^2 is the largest s^2 divided by the width."""
    width, depth = 400, 200_000
    spectrum = iso.predict(iso.mlp(depth, "relu", weights="gaussian", sigma_w=2**0.5), width)
    variance = 5 * depth / width
    assert 2 * spectrum.typical[-1] - math.log(width) == approx(-variance / 2, rel=0.02)
    assert (2 * spectrum.scatter[-1]) ** 2 == approx(variance, rel=0.05)


@pytest.mark.parametrize(
    "network",
    [
        iso.mlp(12, "tanh", weights="gaussian", sigma_w=1.2, sigma_b=0.1),
        iso.mlp(10, "relu", sigma_w=2**0.5),
        iso.mlp(8, "gelu", residual=0.3, norm="rms"),
        iso.mlp(widths=[24, 48, 12, 24], activation="erf"),
    ],
)
def test_order_statistics_match_simulations(network):
    trials = np.array(iso.simulate(network, 24, 150, seed=0).trials)
    spectrum = iso.predict(network, 24)
    assert spectrum.rank == approx(np.isfinite(trials).sum(axis=1).mean(), abs=0.75)
    is_nonzero = np.isfinite(trials).all(axis=0)
    stds = trials[:, is_nonzero].std(axis=0)
    errors = spectrum.typical[is_nonzero] - np.median(trials[:, is_nonzero], axis=0)
    assert (np.abs(errors) < np.maximum(stds / 2, 0.05)).all()
    assert np.median(np.abs(spectrum.scatter[is_nonzero] / stds - 1)) < 0.15
    # The infinite-width edge would fail the same tolerance.
    _, upper_edge = iso.predict(network).log_singular_values.support()
    assert upper_edge - spectrum.typical[-1] > stds[-1] / 2


@settings(max_examples=25)
@given(
    activation=st.sampled_from(["tanh", "relu", "gelu", "hard_tanh", "linear"]),
    depth=st.integers(1, 300),
    width=st.integers(1, 300),
    residual=st.sampled_from([None, 0.1, 2.0]),
)
def test_any_network_has_valid_order_statistics(activation, depth, width, residual):
    spectrum = iso.predict(iso.mlp(depth, activation, sigma_w=1.2, residual=residual), width)
    assert spectrum.typical.shape == spectrum.scatter.shape == (width,)
    assert (np.sort(spectrum.typical) == spectrum.typical).all()
    assert np.isfinite(spectrum.scatter).all()
    assert spectrum.scatter.min() >= 0


@pytest.fixture(scope="module")
def isometry_spectrum():
    return iso.predict(iso.mlp(widths=[40, 40, 10], activation="linear"), width=True)


def test_isometry_has_unit_singular_values_at_its_own_width(isometry_spectrum):
    assert isometry_spectrum.typical == approx(np.zeros(10), abs=1e-7)
    assert isometry_spectrum.condition_number == approx(1, abs=1e-9)


def test_isometry_has_no_scatter(isometry_spectrum):
    assert isometry_spectrum.scatter.max() == approx(0, abs=1e-9)


def test_finite_spectrum_can_be_pickled(isometry_spectrum):
    assert pickle.loads(pickle.dumps(isometry_spectrum)).rank == 10


def test_wide_network_has_no_values_in_a_gap():
    values = np.exp(iso.predict(iso.mlp(1, "leaky_relu(0.1)"), 5000).typical)
    assert np.minimum(abs(values - 0.1), abs(values - 1)).max() < 1e-3
