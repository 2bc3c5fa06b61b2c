"""The methods that all laws share, and affine transformations of a law."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import isometry as iso
from isometry.laws import discrete, from_scipy, marchenko_pastur, semicircle

from support.laws import assert_law_identities, integrate_law

LAWS = [
    marchenko_pastur(0.3),
    marchenko_pastur(1.0),
    marchenko_pastur(4.0),
    semicircle(2.0, mean=-1.0),
    discrete([0, 2, 5], [1, 2, 1]),
    from_scipy(stats.gamma(3)),
    from_scipy(stats.poisson(3)),
]
GRID = np.linspace(-6, 8, 29)

parametrize_all_laws = pytest.mark.parametrize("law", LAWS)
parametrize_two_laws = pytest.mark.parametrize("law", LAWS[::4], ids=["continuous", "discrete"])
parametrize_scale = pytest.mark.parametrize("scale", [3.0, -0.5])


@parametrize_all_laws
def test_law_satisfies_the_identities(law):
    assert_law_identities(law)


@parametrize_all_laws
def test_moments_match_integrals_of_the_density(law):
    orders = range(4)
    expected = integrate_law(law, lambda x: np.array([x**order for order in orders]))
    assert expected.tolist() == approx([law.moment(order) for order in orders])


@parametrize_all_laws
def test_variance_matches_the_moments(law):
    assert law.var() == approx(law.moment(2) - law.mean() ** 2)


@parametrize_all_laws
def test_stieltjes_matches_the_integral_of_the_density(law):
    assert law.stieltjes(1 - 2j) == approx(integrate_law(law, lambda x: 1 / (x - 1 + 2j)))


def test_stieltjes_on_the_support_is_the_limit_from_above():
    x = np.linspace(-1.999, 1.999, 41)
    expected = (-x + 1j * np.sqrt(4 - x * x)) / 2
    np.testing.assert_allclose(semicircle().stieltjes(x), expected, atol=1e-11)


@parametrize_two_laws
def test_result_has_the_shape_of_the_argument(law):
    assert np.isscalar(law.pdf(1))
    assert law.cdf(np.ones((2, 0, 3))).shape == (2, 0, 3)


@parametrize_two_laws
def test_cdf_follows_scipy_at_nonfinite_points(law):
    assert law.cdf([math.nan, math.inf, -math.inf]) == approx([math.nan, 1, 0], nan_ok=True)


@parametrize_two_laws
def test_ppf_follows_scipy_outside_the_open_unit_interval(law):
    assert law.ppf([-0.1, 0, 1, 2]) == approx([math.nan, *law.support(), math.nan], nan_ok=True)


@parametrize_two_laws
def test_rvs_accepts_seed_for_random_state(law):
    np.testing.assert_array_equal(law.rvs((2, 3), random_state=0), law.rvs((2, 3), seed=0))


def test_isf_is_the_upper_quantile():
    assert semicircle().isf(0.2) == approx(-semicircle().ppf(0.2))


@pytest.mark.parametrize(
    ("ratio", "function", "expected"), [(0.5, math.log, math.log(2) - 1), (2, lambda x: x * x, 3)]
)
def test_expect_matches_closed_forms(ratio, function, expected):
    assert marchenko_pastur(ratio).expect(function) == approx(expected)


def test_free_cumulants_are_accurate_for_a_narrow_law():
    assert discrete([999, 1001]).free_cumulants(6) == approx([1000, 1, 0, -1, 0, 2])


@parametrize_scale
def test_affine_transform_of_a_semicircle_is_a_semicircle(scale):
    law = np.float64(scale) * semicircle() + 1
    expected = semicircle(scale**2, 1)
    for method in ("pdf", "cdf", "sf"):
        assert getattr(law, method)(GRID) == approx(getattr(expected, method)(GRID), abs=1e-12)
    assert law.stieltjes(GRID + 0.1j) == approx(expected.stieltjes(GRID + 0.1j))
    assert law.moment(3) == approx(expected.moment(3))
    assert law.support() == approx(expected.support())


@parametrize_scale
def test_affine_transform_can_be_a_summand(scale):
    law = iso.free_sum(scale * semicircle() + 1, semicircle())
    assert law.cdf(GRID) == approx(semicircle(scale**2 + 1, 1).cdf(GRID), abs=1e-8)


@parametrize_scale
def test_affine_transform_maps_atoms_exactly(scale):
    law = 0.1 + scale * marchenko_pastur(2)
    assert law.atoms == {0.1: 0.5}
    assert law.cdf(0.1) == (0.5 if scale > 0 else 1.0)
    assert_law_identities(law)


def test_adding_two_laws_raises():
    with pytest.raises(iso.InvalidLaw, match="free_sum"):
        semicircle() + semicircle()
