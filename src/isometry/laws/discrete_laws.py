"""Laws on finitely many points: discrete laws, and the empirical laws of samples."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from isometry.array_types import FloatArray
from isometry.errors import InvalidLaw, NotResolved
from isometry.laws.base import Band, Law
from isometry.laws.table import Table, build_table, merge_atoms


class Discrete(Law):
    """A law on finitely many points, as `discrete` returns it.

    Args:
        points: The distinct locations, ascending.
        weights: The positive weight of each point. The weights need not sum to 1.

    Attributes:
        points: The distinct locations, ascending.
        masses: The weights, normalized to sum to 1.

    Example:
        >>> Discrete(np.array([0.0, 1.0]), np.array([3.0, 1.0])).mean()
        0.25
    """

    def __init__(self, points: FloatArray, weights: FloatArray) -> None:
        cumulative_weights = np.r_[0.0, np.cumsum(weights)]
        self.points = points
        self.masses = weights / cumulative_weights[-1]
        self._cumulative_masses = cumulative_weights / cumulative_weights[-1]

    @cached_property
    def atoms(self) -> dict[float, float]:
        return dict(zip(self.points.tolist(), self.masses.tolist(), strict=True))

    @property
    def bands(self) -> list[Band]:
        return []

    def support(self) -> Band:
        return float(self.points[0]), float(self.points[-1])

    def _apply_affine_map(self, scale: float, shift: float) -> Law:
        return discrete(scale * self.points + shift, self.masses)

    def _pdf(self, x: FloatArray) -> FloatArray:
        return np.zeros(len(x))

    def _cdf(self, x: FloatArray) -> FloatArray:
        return self._cumulative_masses[np.searchsorted(self.points, x, side="right")]

    def _ppf(self, q: FloatArray) -> FloatArray:
        return self.points[np.searchsorted(self._cumulative_masses[1:], q)]

    @property
    def _quadrature_rule(self) -> tuple[FloatArray, FloatArray]:
        return self.points, self.masses

    def _compute_stieltjes(self, z: FloatArray) -> FloatArray:
        is_finite = np.isfinite(self.points)
        points, masses = self.points[is_finite], self.masses[is_finite]
        return np.array([masses @ (1 / (points - pole)) for pole in z])

    @cached_property
    def log_table(self) -> Table:
        is_positive = self.points > 0
        log_law = Discrete(np.log(self.points[is_positive]), self.masses[is_positive])
        return log_law.to_table(1.0, logarithmic=True)

    def to_table(self, scale: float, logarithmic: bool) -> Table:
        atoms = np.c_[scale * self.points, self.masses][np.isfinite(self.points)]
        return build_table(None, atoms, [], logarithmic)


class Empirical(Discrete):
    """The empirical law of a sample, as `empirical` returns it.

    `atoms` lists only the repeated values, the infinite values, and 0 in a nonnegative sample.
    `pdf` is a histogram of the other values.

    Args:
        values: The sample, as a vector in any order.

    Attributes:
        values: The sample, ascending and read-only.

    Example:
        >>> Empirical(np.array([2.0, 1.0, 2.0, 3.0])).atoms
        {2.0: 0.5}
    """

    def __init__(self, values: FloatArray) -> None:
        self.values = np.sort(values)
        self.values.flags.writeable = False
        points, counts = np.unique(self.values, return_counts=True)
        super().__init__(points, counts)
        self._is_atom = (counts > 1) | np.isinf(points) | ((points == 0) & (points[0] == 0))

    @cached_property
    def atoms(self) -> dict[float, float]:
        points, masses = self.points[self._is_atom], self.masses[self._is_atom]
        return dict(zip(points.tolist(), masses.tolist(), strict=True))

    @property
    def non_atom_values(self) -> FloatArray:
        """The values that are not part of an atom, ascending."""
        return self.points[~self._is_atom]

    @property
    def bands(self) -> list[Band]:
        values = self.non_atom_values
        return [(float(values[0]), float(values[-1]))] if len(values) else []

    def _apply_affine_map(self, scale: float, shift: float) -> Law:
        return Empirical(scale * self.values + shift)

    def _pdf(self, x: FloatArray) -> FloatArray:
        values = self.non_atom_values
        if len(values) < 2:
            return np.zeros(len(x))
        # Bins of equal mass adapt to a sample that spans many orders of magnitude.
        bin_count = math.ceil(len(values) ** (1 / 3))
        edges = np.unique(np.quantile(values, np.linspace(0, 1, bin_count + 1), method="nearest"))
        with np.errstate(over="ignore"):
            densities = np.histogram(values, edges)[0] / (len(self.values) * np.diff(edges))
        return np.r_[0.0, densities, 0.0][np.searchsorted(edges, x, side="right")]


class CensoredEmpirical(Empirical):
    """A left-censored sample: the lowest `unresolved_fraction` of its `values` are unreliable.

    `tail_cdf` estimates the CDF of that fraction. It must return 1 above the censoring point.
    """

    def __init__(
        self,
        values: FloatArray,
        unresolved_fraction: float,
        tail_cdf: Callable[[FloatArray], FloatArray],
    ) -> None:
        super().__init__(values)
        self.unresolved_fraction = unresolved_fraction
        self._tail_cdf = tail_cdf

    def _cdf(self, x: FloatArray) -> FloatArray:
        return np.minimum(super()._cdf(x), self._tail_cdf(x))

    def _ppf(self, q: FloatArray) -> FloatArray:
        if q.min() <= self.unresolved_fraction:
            raise NotResolved(
                f"the quantile q={q.min():.3g} lies in the lowest {self.unresolved_fraction:.1%} "
                "of the values, which are below the floor of this measurement. Use method='exact'."
            )
        return super()._ppf(q)

    def __repr__(self) -> str:
        return f"<Empirical law whose lowest {self.unresolved_fraction:.1%} is not resolved>"


def _validate_vector(name: str, values: ArrayLike) -> FloatArray:
    """Return `values` as a nonempty vector of finite floats. Errors refer to it as `name`."""
    array = np.atleast_1d(values)
    if array.dtype.kind not in "biuf" or array.ndim != 1:
        raise InvalidLaw(
            f"{name} must be a one-dimensional array of real numbers, "
            f"got {array.dtype} of shape {array.shape}"
        )
    if not array.size:
        raise InvalidLaw(f"{name} must have at least one element, got an empty array")
    if not np.isfinite(array).all():
        raise InvalidLaw(f"{name} must be finite, got {array[~np.isfinite(array)][0]}")
    return array.astype(float)


def discrete(points: ArrayLike, masses: ArrayLike | None = None) -> Discrete:
    """Return the discrete law with the given `masses` at `points`.

    Args:
        points: Finite locations, in any order. The masses of repeated locations are added.
        masses: A nonnegative weight for each point, normalized to sum to 1. None means equal ones.

    Returns:
        A law that consists of atoms only.

    Raises:
        InvalidLaw: If either argument is empty, not finite or not one-dimensional, if their
            lengths differ, or if `masses` has a negative entry or no positive one.

    Example:
        >>> discrete([2, 0, 2], [1, 2, 1]).atoms
        {0.0: 0.5, 2.0: 0.5}
    """
    points = _validate_vector("points", points)
    masses = np.ones(len(points)) if masses is None else _validate_vector("masses", masses)
    if len(masses) != len(points):
        raise InvalidLaw(
            f"points and masses must have the same length, got {len(points)} and {len(masses)}"
        )
    if masses.min() < 0:
        raise InvalidLaw(f"masses must be nonnegative, got {masses.min():g}")
    if not masses.any():
        raise InvalidLaw("masses must have a positive entry, got all 0")
    return Discrete(*merge_atoms(points, masses))


def empirical(values: ArrayLike) -> Empirical:
    """Return the empirical law of the sample `values`.

    Args:
        values: A vector of finite real numbers, such as the eigenvalues of a matrix.

    Returns:
        A law that gives each value the same mass. Its attribute `values` is the sorted sample.

    Raises:
        InvalidLaw: If `values` is empty, not finite or not one-dimensional.

    Example:
        >>> empirical([3, 1, 2]).median()
        2.0
    """
    return Empirical(_validate_vector("the sample's values", values))
