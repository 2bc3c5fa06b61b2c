"""Assertions and an independent quadrature that apply to any probability law."""

import numpy as np
import pytest

# A tanh-sinh rule on [0, 1], which tolerates the singular densities at the edges of a band.
_STEPS = np.arange(-100, 101) / 32
_TANH_SINH_NODES = 1 / (1 + np.exp(-np.pi * np.sinh(_STEPS)))
_TANH_SINH_WEIGHTS = _TANH_SINH_NODES * _TANH_SINH_NODES[::-1] * np.pi * np.cosh(_STEPS) / 32


def assert_law_identities(law):
    """Assert that the quantiles, CDF, density and support of `law` agree with each other."""
    probabilities = np.r_[1e-9, 1e-4, np.linspace(0.013, 0.99, 21), 1 - 1e-4, 1 - 1e-9]
    quantiles = law.ppf(probabilities)
    assert not np.isnan(quantiles).any()
    assert law.cdf(-np.inf) == law.atoms.get(-np.inf, 0.0)
    assert law.cdf(np.inf) == 1.0
    is_finite = np.isfinite(quantiles)
    if not is_finite.any():  # all but 1e-9 of the mass is at -inf
        return
    probabilities, x = probabilities[is_finite], quantiles[is_finite]

    # The first term is relative to x. The second grows with the law's own scale, also at x = 0.
    offset = (1e-12 + 10 * law.mass_error) * (1 + np.abs(x)) + 10 * law.location_error
    assert (law.cdf(x + offset) >= probabilities - 1e-8).all()
    assert (law.cdf(x - offset) <= probabilities + 1e-8).all()

    _assert_valid_on_grid(law, x)

    low, high = law.support()
    assert low <= quantiles[0] + 1e-7 * (1 + abs(x[0]))
    assert high >= x[-1] - 1e-7 * (1 + abs(x[-1]))


def _assert_valid_on_grid(law, quantiles):
    """Assert that `law` has a valid density and CDF at, around and far outside `quantiles`."""
    low, high = quantiles[0], quantiles[-1]
    span = high - low + 1e-9
    distances = 10.0 ** np.arange(-2, 12, 2)
    surrounding_points = np.linspace(low - span, high + span, 101)
    grid = np.sort(np.r_[quantiles, surrounding_points, low - distances, high + distances])
    pdf, cdf = law.pdf(grid), law.cdf(grid)
    assert np.isfinite(pdf).all()
    assert pdf.min() >= 0
    assert 0 <= cdf[0] <= cdf[-1] <= 1
    assert np.diff(cdf).min() >= 0
    np.testing.assert_allclose(law.sf(grid), 1 - cdf, atol=1e-12)

    # A value must not depend on the other points of the call, except where rounding decides it.
    for index in range(2, len(grid), 19):
        x = grid[index]
        is_clear_of_atoms = all(abs(x - location) > 1e-9 for location in law.atoms)
        if pdf[index] * (1 + abs(x)) < 1e5 and is_clear_of_atoms:
            assert law.cdf(x) == pytest.approx(cdf[index], abs=1e-8)
            assert law.pdf(x) == pytest.approx(pdf[index], rel=1e-6, abs=1e-9 / span)


def integrate_law(law, function):
    """Return E `function`(x) from the density and atoms of `law`, without the package's quadrature.

    `function` may return several integrands, stacked along a new first axis.
    """
    total = sum(mass * function(location) for location, mass in law.atoms.items())
    zero_mass = law.atoms.get(-np.inf, 0.0)
    probabilities = np.r_[1e-12, 1e-8, 1e-5, 1e-3, np.linspace(0.02, 0.98, 12), 1 - 1e-5, 1 - 1e-12]
    quantiles = law.ppf(zero_mass + (1 - zero_mass) * probabilities)
    for low, high in law.bands:
        interior = quantiles[(quantiles > low + 1e-6) & (quantiles < high - 1e-6)]
        breakpoints = np.unique(np.r_[low, interior, high])
        breakpoints = breakpoints[np.isfinite(breakpoints)]
        lengths = np.diff(breakpoints)
        x = breakpoints[:-1, None] + lengths[:, None] * _TANH_SINH_NODES
        total += lengths @ (law.pdf(x) * function(x)) @ _TANH_SINH_WEIGHTS
    return total
