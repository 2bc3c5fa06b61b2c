"""The mean gain of dense layers, compared with direct integration."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy import integrate

import isometry as iso


def integrate_gaussian(function, variance):
    def compute_integrand(z):
        return function(math.sqrt(variance) * z) * math.exp(-z * z / 2) / math.sqrt(2 * math.pi)

    return integrate.quad(compute_integrand, -12, 12, epsrel=1e-12)[0]


def test_each_layer_uses_its_own_preactivation_variance():
    mean_square = 2.0
    expected = 0.0
    for _ in range(4):
        variance = 1.3**2 * mean_square + 0.2**2
        mean_square = integrate_gaussian(lambda x: math.tanh(x) ** 2, variance)
        expected += math.log(1.3**2 * integrate_gaussian(lambda x: math.cosh(x) ** -4, variance))
    network = iso.mlp(4, sigma_w=1.3, sigma_b=0.2, input_variance=2.0)
    assert iso.predict(network).log_mean == approx(expected, abs=1e-10)


@pytest.mark.parametrize("biases", ["uniform", "rademacher"])
@pytest.mark.parametrize("sigma_b", [2.5, 40.0, 1e6])
def test_bias_that_spans_many_periods_gives_the_exact_gain(biases, sigma_b):
    """E cos^2(g + b) = (1 + exp(-2 q) E cos 2b) / 2, for a Gaussian g of variance q."""
    network = iso.mlp(1, "sin", sigma_w=0.2, sigma_b=sigma_b, biases=biases)
    if biases == "rademacher":
        mean_cosine = np.cos(2 * sigma_b)
    else:
        mean_cosine = np.sinc(2 * 3**0.5 * sigma_b / np.pi)
    chi = 0.04 * (1 + math.exp(-0.08) * mean_cosine) / 2
    assert iso.predict(network).log_mean == approx(math.log(chi), abs=1e-8)
