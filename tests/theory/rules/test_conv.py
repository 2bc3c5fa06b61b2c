"""Convolutions, compared with dense layers and with a random walk."""

import math

import numpy as np
import pytest
from pytest import approx

import isometry as iso


@pytest.mark.parametrize(
    "options", [{"weights": "gaussian", "padding": "circular"}, {"weights": "orthogonal"}]
)
def test_convolution_without_border_effects_has_the_dense_law(options):
    network = iso.cnn(3, "tanh", pixels=(2, 3), sigma_w=1.3, **options)
    expected = iso.predict(iso.mlp(3, "tanh", sigma_w=1.3, weights=options["weights"]))
    spectrum = iso.predict(network)
    assert spectrum.cdf_error == 0
    assert iso.compare(spectrum, expected).ks == approx(0, abs=1e-12)
    assert iso.compare(spectrum, iso.simulate(network, 96, 2, seed=0)).ks < 0.02
    assert iso.propagate(network).spread[-1] == approx(expected.spread, rel=0.05)


@pytest.mark.parametrize(("length", "tolerance"), [(7, 1e-9), (50, 5e-3)])
def test_zero_padding_gain_is_the_survival_probability_of_a_random_walk(length, tolerance):
    indices = np.arange(length)
    transition = (np.abs(indices[:, None] - indices) <= 1) / 3
    survival_per_axis = np.linalg.matrix_power(transition, 30).sum() / length
    network = iso.cnn(30, "linear", pixels=(length, length), weights="gaussian")
    assert math.exp(iso.predict(network).log_mean) == approx(survival_per_axis**2, rel=tolerance)
