"""The moments of a softmax of normal logits, compared with Monte Carlo estimates."""

import numpy as np
import pytest
from pytest import approx
from scipy import special

from isometry.theory.covariance.softmax import compute_softmax_moments


@pytest.mark.parametrize(("key_count", "std"), [(2, 0.5), (5, 3.0), (64, 1.0), (64, 12.0)])
def test_moments_match_monte_carlo(key_count, std):
    logits, noise = std * np.random.default_rng(0).standard_normal((2, 40_000, key_count))
    weights = special.softmax(logits, axis=1)
    correlated_weights = special.softmax(0.6 * logits + 0.8 * noise, axis=1)
    square_sums = np.vecdot(weights, weights)
    jacobian_squares = square_sums - 2 * np.vecdot(weights**2, weights) + square_sums**2

    moments = compute_softmax_moments(np.array([float(key_count)]), np.array([std**2]))
    assert moments.collision_probability == approx(square_sums.mean(), rel=0.01)
    assert moments.entropy == approx(special.entr(weights).sum(axis=1).mean(), rel=0.02)
    assert moments.jacobian_square == approx(jacobian_squares.mean(), rel=0.03)
    overlap = moments.compute_overlap(np.array([0.6]))[0] + 1 / key_count
    assert overlap == approx(np.vecdot(weights, correlated_weights).mean(), rel=0.1)
