"""An adapter from frozen `scipy.stats` distributions to `Law`."""

import math
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from isometry.array_types import FloatArray
from isometry.errors import InvalidLaw
from isometry.laws.base import Band, Law
from isometry.laws.discrete_laws import discrete
from isometry.laws.series import to_free_cumulants

# A discrete distribution is truncated to the points that hold all but this mass, which must lie
# within this distance of its median.
_MAX_TRUNCATED_MASS = 1e-15
_MAX_DISCRETE_RADIUS = 10**6
# A tail index is estimated from the density at one of these distances and at its square.
_TAIL_DISTANCES = (1e7, 1e15, 1e30)
# The methods of frozen distributions that SciPy's newer classes, such as `Normal`, have renamed.
_RENAMED_METHODS = {"sf": "ccdf", "ppf": "icdf", "isf": "iccdf", "var": "variance"}
_UNCHANGED_METHODS = ("pdf", "logpdf", "cdf", "median", "moment")


class ScipyContinuous(Law):
    """The law of a frozen continuous SciPy `distribution` whose support is `band`."""

    def __init__(self, distribution: Any, band: Band) -> None:
        self.distribution = distribution
        self._band = band

    @cached_property
    def atoms(self) -> dict[float, float]:
        return {}

    @property
    def bands(self) -> list[Band]:
        return [self._band]

    def _pdf(self, x: FloatArray) -> FloatArray:
        return self.distribution.pdf(x)

    def _cdf(self, x: FloatArray) -> FloatArray:
        return self.distribution.cdf(x)

    def _sf(self, x: FloatArray) -> FloatArray:
        return self.distribution.sf(x)

    def _ppf(self, q: FloatArray) -> FloatArray:
        return self.distribution.ppf(q)

    def isf(self, q: Any) -> Any:
        return self.distribution.isf(q)

    def var(self) -> float:
        return float(self.distribution.var())

    @cached_property
    def _tail_indices(self) -> FloatArray:
        """The order from which the moments diverge, for the left tail and for the right tail."""
        tail_indices = np.full(2, math.inf)
        with np.errstate(all="ignore"):
            for distance in _TAIL_DISTANCES:  # the last one without an underflow decides
                near, far = (self.distribution.logpdf([-x, x]) for x in (distance, distance**2))
                estimates = (near - far) / math.log(distance) - 1
                tail_indices = np.where(np.isfinite(far - near), estimates, tail_indices)
        return tail_indices

    def _compute_moment(self, order: int) -> float:
        left_diverges, right_diverges = order > self._tail_indices - 1e-6
        if left_diverges or right_diverges:  # SciPy would return an unconverged quadrature
            left_tail = (-math.inf) ** order if left_diverges else 0.0
            right_tail = math.inf if right_diverges else 0.0
            return left_tail + right_tail
        return float(self.distribution.moment(order))

    def _compute_free_cumulants(self, count: int) -> FloatArray:
        # Raw moments cancel for a narrow law. If its tails are light, its table gives central ones.
        if count + 8 < self._tail_indices.min() and abs(self.mean()) > 2 * self.std():
            return super()._compute_free_cumulants(count)
        return to_free_cumulants(np.array([self.moment(order) for order in range(count + 1)]))


def from_scipy(frozen: Any) -> Law:
    """Return the `Law` of the SciPy distribution `frozen`.

    Args:
        frozen: A frozen `scipy.stats` distribution with scalar parameters, continuous or discrete,
            such as `gamma(2)`, or an instance of SciPy's newer classes, such as `Normal()`.

    Returns:
        The same distribution as a law. A discrete one is truncated to all but 1e-15 of its mass.

    Raises:
        InvalidLaw: If `frozen` is not such a distribution, if its parameters are invalid, or if it
            is discrete and spreads over more than a million points on a side of its median.

    Example:
        >>> from scipy import stats
        >>> from_scipy(stats.uniform(1, 2)).support()
        (1.0, 3.0)
    """
    try:
        support = np.array(frozen.support(), float)
    except AttributeError, TypeError:
        raise InvalidLaw(
            f"expected a frozen SciPy distribution such as gamma(2), got {type(frozen).__name__}"
        ) from None
    if support.shape != (2,) or np.isnan(support).any():
        raise InvalidLaw(
            "the parameters of a SciPy distribution must be valid scalars, "
            f"got a distribution whose support is {support.tolist()!r:.60}"
        )
    if hasattr(frozen, "icdf"):
        frozen = _to_frozen_interface(frozen)
    low, high = support.tolist()
    if hasattr(frozen, "pmf"):
        return _convert_discrete(frozen, low)
    return ScipyContinuous(frozen, (low, high))


def _to_frozen_interface(distribution: Any) -> SimpleNamespace:
    """Return the methods of a new-style `distribution` under a frozen distribution's names."""
    methods = {name: getattr(distribution, name) for name in _UNCHANGED_METHODS}
    methods |= {old: getattr(distribution, new) for old, new in _RENAMED_METHODS.items()}
    is_discrete = distribution.pdf(distribution.icdf(0.5)) == math.inf
    if is_discrete:
        methods["pmf"] = distribution.pmf
    return SimpleNamespace(**methods)


def _convert_discrete(frozen: Any, low: float) -> Law:
    """Return the law of the discrete distribution `frozen`, whose support starts at `low`."""
    family = getattr(frozen, "dist", frozen)
    if hasattr(family, "xk"):  # rv_discrete(values=...) lists its points
        return discrete(family.xk + low - family.xk.min(), family.pk)
    median = frozen.median()
    radius = 8
    while frozen.cdf(median - radius) + frozen.sf(median + radius) > _MAX_TRUNCATED_MASS:
        radius *= 2
        if radius > _MAX_DISCRETE_RADIUS:
            raise InvalidLaw(
                f"a discrete distribution must have all but {_MAX_TRUNCATED_MASS:g} of its mass "
                f"within {_MAX_DISCRETE_RADIUS:,} points of its median {median:g}"
            )
    points = median + np.arange(-radius, radius + 1)
    return discrete(points, frozen.pmf(points))
