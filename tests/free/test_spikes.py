"""Outliers of rank-one perturbations."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import isometry as iso
from isometry.laws import marchenko_pastur

RATIO = 0.25


@pytest.mark.parametrize("strength", [2.0, -0.8])
def test_spiked_covariance_matches_the_closed_form(strength):
    """The location and threshold are from Baik, Ben Arous and Peche, and the overlap from Paul."""
    spike = iso.spike(marchenko_pastur(RATIO), strength, "multiplicative")
    assert spike.location == approx((1 + strength) * (1 + RATIO / strength))
    assert spike.threshold == approx(math.copysign(RATIO**0.5, strength))
    assert spike.overlap == approx((1 - RATIO / strength**2) / (1 + RATIO / strength))


def test_spike_below_the_threshold_stays_in_the_bulk():
    spike = iso.spike(marchenko_pastur(RATIO), 0.4, "multiplicative")
    assert spike.location == 2.25
    assert spike.overlap == 0


def test_additive_spike_matches_a_finite_matrix():
    direction = np.full(600, 600**-0.5)
    matrix = np.diag(np.linspace(0, 1, 600)) + 0.7 * np.outer(direction, direction)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    spike = iso.spike(stats.uniform(), 0.7)
    assert spike.location == approx(eigenvalues[-1], rel=2e-3)
    assert spike.overlap == approx((eigenvectors[:, -1] @ direction) ** 2, rel=2e-3)
