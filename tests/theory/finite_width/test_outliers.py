"""Predicted outliers, compared with the extreme singular values of simulated networks."""

import math

import numpy as np
import pytest
from pytest import approx

import isometry as iso


def simulate_median_log_values(network):
    return np.median(iso.simulate(network, width=192, trials=3, seed=0).trials, axis=0)


@pytest.mark.parametrize(
    ("network", "index"),
    [
        (iso.mlp(40, "relu", residual=0.12), -1),
        (iso.mlp(8, "gelu", residual=0.7), -1),  # just above the threshold
        (iso.critical("tanh", 30, spread=0.3), 0),
        (iso.critical("erf", 120), 0),
        (iso.mlp(200, sigma_w=1.05, sigma_b=0.02, input_variance=0.5), 0),  # after a transient
    ],
)
def test_outlier_matches_the_simulated_extreme_value(network, index):
    [outlier] = iso.predict(network).outliers
    assert outlier == approx(simulate_median_log_values(network)[index], rel=0.05, abs=0.1)


@pytest.mark.parametrize(
    "network",
    [
        iso.mlp(6, "linear", weights="gaussian"),
        iso.mlp(10, "relu", sigma_w=2**0.5),
        iso.mlp(3, "relu", residual=0.3),  # below the threshold
        iso.mlp(12, "tanh", residual=0.2, sigma_b=0.5),
    ],
)
def test_no_outlier_is_predicted_if_the_bulk_contains_every_value(network):
    spectrum = iso.predict(network)
    log_values = simulate_median_log_values(network)
    low, high = spectrum.effective_log_range
    assert spectrum.outliers.size == 0
    assert low - 0.1 <= log_values[0]
    assert log_values[-1] < high + 0.1


def test_distant_outlier_follows_the_derivative_of_the_variance_map():
    network = iso.critical("tanh", 10**6)
    expected = 1e6 * math.log(network.criticality.slope)
    assert iso.predict(network).outliers == approx([expected], rel=0.01)
