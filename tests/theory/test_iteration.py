"""Strides over many repeats must agree with single steps."""

import math

import numpy as np
import pytest
from pytest import approx

import isometry as iso
from isometry.theory import iteration
from isometry.theory.activation_moments import ActivationMoments


def test_strides_sum_a_slow_drift_in_few_steps():
    """The mean square p decays as 1 / (1 + k / 100), which gives its end and the sum of p^2."""
    terms = []

    def apply_decay(moments, count):
        terms.append(count * math.exp(2 * moments.log_mean_square))
        return ActivationMoments(-math.log(math.exp(-moments.log_mean_square) + 0.01))

    end = iteration.iterate_step(apply_decay, ActivationMoments(0.0), 10**6, 1.0, is_pinned=False)
    assert end.log_mean_square == approx(-math.log1p(10**4), abs=1e-9)
    assert math.fsum(terms) == approx(np.sum((1 + np.arange(10**6) / 100) ** -2.0), rel=1e-10)
    assert len(terms) < 5000


@pytest.mark.parametrize(
    "network",
    [
        iso.mlp(20_000, "tanh"),
        iso.mlp(5000, "gelu", residual=0.05),
        iso.mlp(5000, "silu", sigma_w=1.45),
    ],
)
def test_strides_equal_single_steps(network, monkeypatch):
    actual = iso.predict(network)
    monkeypatch.setattr(iteration, "MIN_STRIDE_LENGTH", 10**9)
    expected = iso.predict(network)
    assert actual.log_mean == approx(expected.log_mean, rel=1e-9)
    assert actual.spread == approx(expected.spread, rel=1e-9)
