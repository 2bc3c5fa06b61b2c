"""The gradient explosion of BatchNorm (Yang et al., 2019)."""

import math

from pytest import approx

import isometry as iso


def test_gain_with_relu_tends_to_pi_over_pi_minus_one():
    gains = iso.propagate(iso.mlp(30, "relu", norm="batch", batch=10**6)).chi
    assert gains[-1] == approx(math.pi / (math.pi - 1), rel=1e-4)
