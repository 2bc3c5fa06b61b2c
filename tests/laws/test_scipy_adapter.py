"""Laws that wrap SciPy distributions."""

import math

import pytest
from pytest import approx
from scipy import stats

import isometry as iso
from isometry.laws import from_scipy


def test_isf_is_accurate_in_the_far_tail():
    assert from_scipy(stats.norm()).isf(1e-30) == approx(stats.norm.isf(1e-30))


def test_moments_diverge_only_beyond_the_tail_index():
    law = from_scipy(stats.pareto(5))
    assert law.moment(4) == approx(5)
    assert law.moment(6) == math.inf


def test_new_style_distribution_is_accepted():
    law = from_scipy(stats.truncate(stats.Normal(), 0, 2))
    assert law.mean() == approx(stats.truncnorm(0, 2).mean())


def test_unfrozen_distribution_raises():
    with pytest.raises(iso.InvalidLaw, match="frozen"):
        from_scipy(stats.gamma)


def test_invalid_shape_parameter_raises():
    with pytest.raises(iso.InvalidLaw, match="valid"):
        from_scipy(stats.gamma(-1))
