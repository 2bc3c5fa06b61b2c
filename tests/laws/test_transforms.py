"""The R- and S-transforms."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import isometry as iso
from isometry.laws import from_scipy, marchenko_pastur

UNIFORM = from_scipy(stats.uniform(1, 2))
WISHART = marchenko_pastur(0.3)
POINTS = np.array([-0.9, -0.3, 0, 1e-7, 0.2, -0.3 + 0.2j])


def test_s_transform_matches_the_closed_form():
    assert WISHART.s_transform(POINTS) == approx(1 / (1 + 0.3 * POINTS), rel=1e-9)


def test_r_transform_matches_the_closed_form():
    assert WISHART.r_transform(POINTS) == approx(1 / (1 - 0.3 * POINTS), rel=1e-9)


def test_s_transform_multiplies_under_free_product():
    expected = UNIFORM.s_transform(POINTS) * WISHART.s_transform(POINTS)
    assert iso.free_product(UNIFORM, WISHART).s_transform(POINTS) == approx(expected)


def test_r_transform_adds_under_free_sum():
    expected = UNIFORM.r_transform(POINTS / 2) + WISHART.r_transform(POINTS / 2)
    assert iso.free_sum(UNIFORM, WISHART).r_transform(POINTS / 2) == approx(expected)


def test_point_outside_the_domain_raises():
    with pytest.raises(iso.InvalidInput, match="not defined"):
        UNIFORM.s_transform(-1.5)
