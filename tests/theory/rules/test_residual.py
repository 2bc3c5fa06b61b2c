"""The spectra of residual blocks, compared with closed forms."""

import math

import numpy as np
import pytest
from pytest import approx

import isometry as iso


def test_relu_blocks_have_the_closed_form_moments():
    """For a branch scale a, A A^T is a^2 times a projection of rank 1/2."""
    first_moment, second_moment = 0.1**2 / 2, 0.1**4 / 2
    variance = 2 * first_moment + second_moment - first_moment**2
    spectrum = iso.predict(iso.mlp(100, "relu", residual=0.1))
    assert spectrum.log_mean == approx(100 * math.log1p(first_moment), rel=1e-12)
    assert spectrum.spread == approx(100 * variance / (1 + first_moment) ** 2)


@pytest.mark.parametrize("scale", [0.05, 0.34, 0.575, 0.94, 1.0, 1.18, 5.0, 30.0])
def test_orthogonal_branch_is_accurate_up_to_its_singular_edges(scale):
    """The singular values of I + a O are |1 + a exp(i angle)|, for a uniform angle."""
    law = iso.predict(iso.mlp(1, "linear", residual=scale)).singular_values
    levels = np.array([1e-9, 1e-5, 0.3, 1 - 1e-5, 1 - 1e-9])
    expected = np.sqrt((1 - scale) ** 2 + 4 * scale * np.sin(np.pi * levels / 2) ** 2)
    assert law.ppf(levels) == approx(expected, rel=1e-7, abs=1e-12)
    assert law.support() == approx((abs(1 - scale), 1 + scale), rel=1e-7)


def test_upper_edge_of_a_strong_block_follows_the_largest_derivative():
    network = iso.mlp(1, "silu", sigma_w=1.14, sigma_b=0.2, residual=7.7, input_variance=0.037)
    max_silu_derivative = 1.0998  # the skip connection raises the edge slightly above this bound
    _, upper_edge = iso.predict(network).singular_values.support()
    assert upper_edge == approx(7.7 * 1.14 * max_silu_derivative, rel=0.03)
