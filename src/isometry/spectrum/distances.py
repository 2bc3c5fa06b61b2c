"""The Kolmogorov distance, sup |F - G|, and the Wasserstein distance, the integral of |F - G|."""

import math

import numpy as np

from isometry.array_types import FloatArray
from isometry.laws.base import Law
from isometry.laws.discrete_laws import Discrete

_ATOM_TOLERANCE = 1e-9  # two computed copies of one atom differ by less


def compute_distances(first: Law, second: Law) -> tuple[float, float]:
    """Return the Kolmogorov and Wasserstein distances between `first` and `second`."""
    x = _create_grid(first, second)
    midpoints = (x[1:] + x[:-1]) / 2
    wasserstein = np.diff(x) @ np.abs(first.cdf(midpoints) - second.cdf(midpoints))
    return _compute_max_cdf_gap(first, second, x), float(wasserstein)


def compute_log_law_distances(first: Law, second: Law, log_floor: float) -> tuple[float, float]:
    """Return the Kolmogorov distance and the Wasserstein distance in s, for two laws of ln s.

    Differences between `first` and `second` below `log_floor` are ignored.
    """
    x = np.unique(np.maximum(np.r_[_create_grid(first, second), log_floor], log_floor))
    x = x[np.isfinite(x)]
    kolmogorov = _compute_max_cdf_gap(first, second, x, log_floor)
    return kolmogorov, _compute_exp_wasserstein(first, second, x)


def compute_kolmogorov_distance(law: Law, sample: Discrete) -> float:
    """Return the largest difference between the CDFs of `law` and `sample`."""
    x = np.union1d(sample.points, law.points) if isinstance(law, Discrete) else sample.points
    return _compute_max_cdf_gap(law, sample, x[np.isfinite(x)])


def _select_grid_points(law: Law) -> FloatArray:
    """Return the atoms of `law`, and quantiles that resolve its bulk and both tails."""
    if isinstance(law, Discrete):
        return law.points
    tails = 10.0 ** -np.arange(3.5, 9.5, 0.5)
    return np.r_[law.ppf(np.r_[tails, np.linspace(0, 1, 1002)[1:-1], 1 - tails]), list(law.atoms)]


def _create_grid(first: Law, second: Law) -> FloatArray:
    x = np.unique(np.r_[_select_grid_points(first), _select_grid_points(second)])
    return x[np.isfinite(x)]


def _compute_max_cdf_gap(first: Law, second: Law, x: FloatArray, floor: float = -math.inf) -> float:
    """Return max |F - G| on both sides of each cluster of the sorted points `x`, above `floor`.

    F and G are the CDFs of `first` and `second`.
    """
    starts_cluster = np.diff(x, prepend=-np.inf) > 2 * _ATOM_TOLERANCE
    ends_cluster = np.roll(starts_cluster, -1)
    points = np.r_[-np.inf, x[starts_cluster] - _ATOM_TOLERANCE, x[ends_cluster] + _ATOM_TOLERANCE]
    points = np.maximum(points, floor)
    return float(np.abs(first.cdf(points) - second.cdf(points)).max())


def _compute_exp_wasserstein(first: Law, second: Law, x: FloatArray) -> float:
    """Return the Wasserstein distance in s between `first` and `second`, two laws of ln s.

    The integral is evaluated on the grid `x` of ln s values.
    """
    if not len(x):
        return 0.0
    x = np.r_[-np.inf, x]
    midpoints = np.logaddexp(x[1:], x[:-1]) - math.log(2)
    scaled_area = np.diff(np.exp(x - x[-1])) @ np.abs(first.cdf(midpoints) - second.cdf(midpoints))
    with np.errstate(over="ignore", divide="ignore"):
        return float(np.exp(np.log(scaled_area) + x[-1]))
