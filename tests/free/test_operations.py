"""Free products, sums and powers, against closed forms and against their moments."""

import math
from itertools import combinations

import mpmath
import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st
from pytest import approx
from scipy import stats

import isometry as iso
from isometry.laws import discrete, from_scipy, marchenko_pastur, semicircle

from support.laws import assert_law_identities, integrate_law

UNIT_MEAN_LAWS = [
    marchenko_pastur(0.3),
    marchenko_pastur(2.0),
    discrete([0.5, 3.0], [4, 1]),
    from_scipy(stats.uniform(0.5, 1)),
    from_scipy(stats.gamma(4, scale=0.25)),
    iso.free_sum(semicircle(0.04, 0.5), discrete([0.4, 0.6])),
]
POSITIVE_FLOATS = st.floats(0.01, 100)
ATOMS = st.tuples(POSITIVE_FLOATS | st.just(0.0), POSITIVE_FLOATS)
NONNEGATIVE_LAWS = st.one_of(
    st.lists(ATOMS, min_size=1, max_size=5).map(lambda atoms: discrete(*zip(*atoms, strict=True))),
    POSITIVE_FLOATS.map(marchenko_pastur),
    st.builds(stats.uniform, POSITIVE_FLOATS, POSITIVE_FLOATS),
    st.builds(stats.gamma, st.floats(0.2, 20)),
    st.builds(stats.beta, st.floats(0.4, 5), st.floats(0.4, 5)),
    st.builds(stats.pareto, st.floats(0.3, 4)),
    st.builds(stats.lognorm, st.floats(0.1, 2)),
)


@pytest.fixture(scope="module")
def uniform_times_wishart():
    return iso.free_product(stats.uniform(1, 2), marchenko_pastur(0.3))


@pytest.fixture(scope="module")
def fuss_catalan_law():
    return iso.free_power(marchenko_pastur(1.0), 2.5)


@pytest.mark.parametrize(("operation", "expected_mean"), [(iso.free_product, 1), (iso.free_sum, 2)])
@pytest.mark.parametrize(("first", "second"), list(combinations(UNIT_MEAN_LAWS, 2)))
def test_density_integrates_to_the_exact_moments(operation, expected_mean, first, second):
    law = operation(first, second)
    mass, mean, second_moment, third_moment = integrate_law(
        law, lambda x: np.array([x**order for order in range(4)])
    )
    assert mass == approx(1, rel=1e-6)
    assert mean == approx(expected_mean, rel=1e-6)
    assert second_moment - mean**2 == approx(first.var() + second.var(), rel=1e-5)
    assert third_moment == approx(law.moment(3), rel=1e-5)


def test_product_support_matches_reference_values(uniform_times_wishart):
    assert uniform_times_wishart.support() == approx((0.340928, 5.361913), abs=1e-6)


def test_product_density_matches_an_independent_root_finder(uniform_times_wishart):
    def compute_uniform_m_transform(w):
        return w / 2 * mpmath.log((w - 1) / (w - 3)) - 1

    for x in np.linspace(0.4, 5.3, 8):
        w = mpmath.findroot(
            lambda w, x=x: w * (1 + 0.3 * compute_uniform_m_transform(w)) - x,
            mpmath.mpc(0.8 * x, 0.3 * x),
        )
        expected = abs(float(compute_uniform_m_transform(w).imag)) / (math.pi * x)
        assert uniform_times_wishart.pdf(x) == approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("law", "expected"),
    [
        (iso.free_sum(discrete([-1, 1]), discrete([-1, 1])), stats.arcsine(-2, 4)),
        (iso.free_sum(semicircle(), semicircle(3, mean=1)), stats.semicircular(1, 4)),
        (iso.free_sum(stats.cauchy(), stats.cauchy(1, 2)), stats.cauchy(1, 3)),
        (iso.free_sum(stats.expon(), [3.0]), stats.expon(3)),
        (iso.free_product(stats.pareto(0.7), [2.0]), stats.pareto(0.7, scale=2)),
    ],
)
def test_convolution_matches_the_closed_form(law, expected):
    x = expected.ppf(np.linspace(0.01, 0.99, 30))
    np.testing.assert_allclose(law.pdf(x), expected.pdf(x), rtol=1e-9)
    np.testing.assert_allclose(law.cdf(x), expected.cdf(x), atol=1e-10, rtol=0)
    assert law.support() == approx(expected.support())


def test_fractional_power_has_fuss_catalan_moments(fuss_catalan_law):
    expected = [float(mpmath.binomial(3.5 * k, k) / (2.5 * k + 1)) for k in range(8)]
    assert [fuss_catalan_law.moment(k) for k in range(8)] == approx(expected, rel=1e-12)


def test_fractional_power_has_the_fuss_catalan_edge(fuss_catalan_law):
    assert fuss_catalan_law.support()[1] == approx(3.5**3.5 / 2.5**2.5, rel=1e-10)


def test_fractional_sum_power_of_bernoulli_is_the_kesten_mckay_law():
    degree = 2.5
    x = np.linspace(-2.4, 2.4, 9)
    expected = degree * np.sqrt(4 * (degree - 1) - x**2) / (2 * np.pi * (degree**2 - x**2))
    assert iso.free_sum_power(discrete([-1, 1]), degree).pdf(x) == approx(expected)


def test_sum_with_unbounded_support_can_be_a_factor():
    nested = iso.free_product(iso.free_sum(stats.expon(), [1.0]), marchenko_pastur(0.5))
    expected = iso.free_product(stats.expon(1), marchenko_pastur(0.5))
    assert nested.ppf(0.5) == approx(expected.ppf(0.5))


def test_heavy_tailed_factor_makes_a_moment_infinite():
    assert iso.free_product(stats.pareto(2.5), marchenko_pastur(0.5)).moment(3) == math.inf


def test_eigenvalues_within_rounding_of_zero_count_as_zeros():
    data = np.random.default_rng(0).standard_normal((40, 10))
    eigenvalues = np.linalg.eigvalsh(data @ data.T)
    assert eigenvalues[0] < 0
    assert iso.free_product(eigenvalues, marchenko_pastur(0.5)).atoms == approx({0.0: 0.75})


@settings(max_examples=40)
@given(
    st.sampled_from([iso.free_product, iso.free_sum]),
    st.lists(NONNEGATIVE_LAWS, min_size=2, max_size=3),
)
@example(iso.free_sum, [marchenko_pastur(97)] * 2)  # an atom at 0, far from a wide band
def test_any_convolution_satisfies_the_law_identities(operation, laws):
    assert_law_identities(operation(*laws))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: iso.free_product(semicircle(), [1.0]), "half-line"),
        (lambda: iso.free_product(), "at least one"),
        (lambda: iso.free_power([1.0, 2.0], 0.5), "at least 1"),
        (lambda: iso.free_sum([]), "empty"),
        (lambda: iso.free_sum([1.0, math.nan]), "finite"),
        (lambda: iso.free_sum(iso.predict(iso.mlp(1))), "eigenvalues"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises(iso.InvalidLaw, match=message):
        call()


def test_cdf_of_a_sum_jumps_by_the_mass_of_its_atom():
    rng = np.random.default_rng(0)
    for _ in range(300):
        first = discrete(rng.normal(size=2), [8, 1])
        second = discrete(10 * rng.normal(size=3), [8, 1, 1])
        law = iso.free_sum(first, second)
        [(location, mass)] = law.atoms.items()
        assert mass == approx(8 / 9 + 8 / 10 - 1)
        assert law.cdf(location) - law.cdf(location - 1e-9) == approx(mass, abs=1e-7)
