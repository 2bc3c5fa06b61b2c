"""The base class of laws that the solver evaluates, with the search for their atoms and bands.

The solver handles the continuous part. This module adds the atoms, which are known in closed form,
and keeps the solver's points away from them, since the equations are singular there.
"""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from isometry.array_types import FloatArray
from isometry.errors import NotResolved
from isometry.free.solver import QUANTILE, SURVIVAL, TRANSFORM
from isometry.free.system import EquationSystem, estimate_mass_error
from isometry.laws.base import Band, Law

logger = logging.getLogger(__name__)

_MIN_ATOM_MASS = 1e-12
# The exclusion radius of an atom starts at its location error, and grows by this factor at most
# this many times.
_RADIUS_GROWTH, _MAX_RADIUS_EXPANSIONS = 4, 6
_MAX_RELATIVE_RADIUS = _RADIUS_GROWTH**_MAX_RADIUS_EXPANSIONS
# A radius is tested at these multiples, because a single distance may pass by chance.
_RADIUS_MULTIPLES = np.array([1.0, 1.3, 1.6, 2.0, 3.0])

# The band search starts from the quantiles at these probabilities, and from points outside them at
# these multiples of the law's width. It divides each unresolved interval into four.
_INITIAL_PROBABILITIES = (np.arange(48) + 0.5) / 48
_OUTER_DISTANCES = np.r_[2.0 ** np.arange(-6, 8), 1e4, 1e8, 1e30]
_SPLIT_FRACTIONS = np.arange(1, 4) / 4
_MAX_GRID_SIZE = 10**6


class FactorAtoms(NamedTuple):
    """The `atoms` (location, mass) of a factor, with its `multiplicity` and its `dimension`."""

    atoms: Sequence[tuple[float, float]]
    multiplicity: float
    dimension: float


def combine_atoms(
    factors: Sequence[FactorAtoms], location: float, mass: float
) -> dict[float, float]:
    """Return the atoms of the convolution of `factors` with an atom of `mass` at `location`.

    A choice of one atom from each factor gives an atom if their eigenspaces intersect in general
    position. The locations add, and so do the codimensions.
    """
    locations, masses = np.array([location]), np.array([mass])
    for atoms, multiplicity, dimension in factors:
        factor_locations, factor_masses = np.reshape(atoms, (-1, 2)).T
        codimensions = multiplicity * dimension * (1 - factor_masses)
        # Discard the light atoms before all pairs are formed.
        is_heavy = codimensions < masses.max(initial=0.0) - _MIN_ATOM_MASS
        factor_locations, codimensions = factor_locations[is_heavy], codimensions[is_heavy]
        rows, columns = np.nonzero(masses[:, None] - codimensions > _MIN_ATOM_MASS)
        locations = locations[rows] + multiplicity * factor_locations[columns]
        masses = masses[rows] - codimensions[columns]
    is_kept = masses > _MIN_ATOM_MASS
    return dict(sorted(zip(locations[is_kept].tolist(), masses[is_kept].tolist(), strict=True)))


class _GridValues(NamedTuple):
    """The continuous part of a law at some points."""

    is_in_band: FloatArray
    density: FloatArray
    mass_above: FloatArray


class SolvedLaw(Law):
    """The law of x = (zeta + `shift`) / `scale`, where zeta is the solver's variable.

    `rank` is the mass of the finite x. The rounding errors follow from `factor_count` and from
    `zeta_magnitude`, the magnitude of the terms that sum to zeta.
    """

    def __init__(
        self, shift: float, scale: float, rank: float, factor_count: float, zeta_magnitude: float
    ) -> None:
        self.shift = shift
        self.scale = scale
        self.rank = rank
        self.mass_error = estimate_mass_error(factor_count)
        self.location_error = 2e-15 * (abs(shift) + zeta_magnitude) / scale

    @property
    @abstractmethod
    def system(self) -> EquationSystem:
        """The equations that the solver evaluates."""

    @property
    @abstractmethod
    def _zeta_atoms(self) -> dict[float, float]:
        """The finite atoms, as a dict from zeta to mass in ascending order."""

    @cached_property
    def atoms(self) -> dict[float, float]:
        zeros = {-math.inf: 1 - self.rank} if self.rank < 1 else {}
        return zeros | {self._to_x(zeta): mass for zeta, mass in self._zeta_atoms.items()}

    @cached_property
    def bands(self) -> list[Band]:
        if self._is_discrete:
            return []
        masses_above = self.rank * _INITIAL_PROBABILITIES
        if self._zeta_atoms:  # sample the continuous mass between the atoms, however small it is
            upper = np.r_[self.rank, self._masses_above_atoms]
            lower = np.r_[self._masses_above_atoms + self._atom_masses, 0.0]
            fractions = _INITIAL_PROBABILITIES[:: 1 + min(len(self._zeta_atoms) // 4, 23)]
            masses_above = np.r_[masses_above, (lower + np.outer(fractions, upper - lower)).ravel()]
        bands = _find_bands(
            self._evaluate_continuous_part,
            self._compute_quantiles(masses_above),
            self.system.width,
            self.mass_error,
            self.scale * self.location_error,
        )
        edges = np.reshape(bands, (-1, 2))
        if self._zeta_atoms:  # an edge within rounding of an atom is at that atom
            atom = self._atom_locations[self._find_nearest_atom(edges)]
            is_at_atom = np.abs(edges - atom) < 9 * self._estimate_zeta_error(atom)
            edges = np.where(is_at_atom, atom, edges)
        return [(self._to_x(low), self._to_x(high)) for low, high in edges.tolist()]

    def _pdf(self, x: FloatArray) -> FloatArray:
        if self._is_discrete:
            return np.zeros(len(x))
        zeta = self._move_off_atoms(self._to_zeta(x))
        m = self.system.solve_task(TRANSFORM, zeta)["m"]
        density = np.abs(m.imag) * (self.scale / math.pi)
        return np.where(np.abs(zeta) < self._max_zeta / 2, density, 0.0)

    def _sf(self, x: FloatArray) -> FloatArray:
        return self._compute_mass_above(self._to_zeta(x))

    def _cdf(self, x: FloatArray) -> FloatArray:
        return 1 - self._sf(x)

    def _ppf(self, q: FloatArray) -> FloatArray:
        return (self._compute_quantiles(1 - q) + self.shift) / self.scale

    def compute_continuous_sf(self, x: FloatArray) -> FloatArray:
        return self._evaluate_continuous_part(self._to_zeta(x)).mass_above

    @property
    def _max_zeta(self) -> float:
        """The |zeta| beyond which a point is treated as infinite."""
        return 1e99 if self.system.logarithmic else 1e40 * self.system.width

    def _to_zeta(self, x: FloatArray) -> FloatArray:
        low = (self.shift - self._max_zeta) / self.scale
        high = (self.shift + self._max_zeta) / self.scale
        return np.minimum(np.maximum(x, low), high) * self.scale - self.shift

    def _to_x(self, zeta: float) -> float:
        """Return the x of `zeta`, rounded to 0 within its error so that a sum can be a factor."""
        x = (zeta + self.shift) / self.scale
        return 0.0 if abs(x) <= self.location_error else x

    def _estimate_zeta_error(self, zeta: Any) -> Any:
        """Return a bound on the rounding error of the points `zeta`."""
        factor_magnitude = np.minimum(abs(zeta), 10 * self.system.width) + self.system.width
        representation_error = np.maximum(2e-15 * abs(zeta), self.scale * self.location_error)
        return (self.mass_error + 2e-15) * factor_magnitude + representation_error

    @cached_property
    def _is_discrete(self) -> bool:
        """Whether the atoms hold all the mass, to rounding."""
        masses = self._zeta_atoms.values()
        return bool(masses) and math.fsum(masses) > self.rank - self.mass_error * len(masses)

    @cached_property
    def _atom_locations(self) -> FloatArray:
        return np.array(list(self._zeta_atoms))

    @cached_property
    def _atom_masses(self) -> FloatArray:
        return np.array(list(self._zeta_atoms.values()))

    @cached_property
    def _masses_above_atoms(self) -> FloatArray:
        """The total mass strictly above each atom."""
        return self._compute_mass_above(self._atom_locations)

    @cached_property
    def _exclusion_radii(self) -> FloatArray:
        """For each atom, the distance beyond which the solver's CDF includes its full mass."""
        locations = self._atom_locations
        radii = self._estimate_zeta_error(locations)
        min_jumps = self._atom_masses - 1e-9 - 100 * self.mass_error
        for _ in range(0 if self._is_discrete else _MAX_RADIUS_EXPANSIONS):
            offsets = np.outer(_RADIUS_MULTIPLES, radii)
            points = np.r_[locations - offsets, locations + offsets].ravel()
            masses_above = self.system.solve_task(SURVIVAL, points)["mass_above"]
            left, right = masses_above.reshape(2, *offsets.shape)
            is_too_small = (left - right < min_jumps).any(axis=0)
            if not is_too_small.any():
                break
            radii[is_too_small] *= _RADIUS_GROWTH
        return np.asarray(radii)

    def _find_nearest_atom(self, zeta: FloatArray) -> np.ndarray:
        """Return the index of the atom that is nearest to each `zeta`."""
        locations = self._atom_locations
        return np.searchsorted((locations[1:] + locations[:-1]) / 2, zeta)

    def _move_off_atoms(self, zeta: FloatArray) -> FloatArray:
        """Return `zeta` with each point inside an atom's exclusion radius moved to that radius.

        A point that equals the atom to rounding moves up, so that the CDF is right-continuous.
        """
        if not self._zeta_atoms:
            return zeta
        nearest = self._find_nearest_atom(zeta)
        atom = self._atom_locations[nearest]
        offset, error = zeta - atom, self._estimate_zeta_error(atom)
        if not (np.abs(offset) <= _MAX_RELATIVE_RADIUS * error).any():
            return zeta
        radius = self._exclusion_radii[nearest]
        moved = atom + np.where(offset < -error, -radius, radius)
        return np.where(np.abs(offset) <= radius, moved, zeta)

    def _solve_survival(self, zeta: FloatArray) -> np.ndarray:
        """Return the solver's SURVIVAL results at `zeta`.

        A descent that stops above the real axis counts only a part of a nearby atom, so such a
        point is solved again farther from the atom.
        """
        results = self.system.solve_task(SURVIVAL, zeta)
        if not self._zeta_atoms:
            return results
        atom = self._atom_locations[self._find_nearest_atom(zeta)]
        offset = zeta - atom
        max_offset = _MAX_RELATIVE_RADIUS * self._estimate_zeta_error(atom)
        while True:
            indices = np.flatnonzero((results["imag_offset"] > 0) & (np.abs(offset) < max_offset))
            if not len(indices):
                return results
            offset[indices] *= _RADIUS_GROWTH
            retries = self.system.solve_task(SURVIVAL, atom[indices] + offset[indices])
            is_on_axis = retries["imag_offset"] == 0
            results[indices[is_on_axis]] = retries[is_on_axis]

    def _compute_atom_mass_above(self, zeta: FloatArray) -> FloatArray:
        """Return the total mass of the atoms strictly above each `zeta`."""
        suffix_sums = np.r_[np.cumsum(self._atom_masses[::-1])[::-1], 0.0].clip(0, self.rank)
        return suffix_sums[np.searchsorted(self._atom_locations, zeta, side="right")]

    def _evaluate_continuous_part(self, zeta: FloatArray) -> _GridValues:
        zeta = self._move_off_atoms(zeta)
        results = self._solve_survival(zeta)
        return _GridValues(
            is_in_band=results["is_in_band"] == 1,
            density=-results["m"].imag / math.pi,
            mass_above=results["mass_above"] - self._compute_atom_mass_above(zeta),
        )

    def _compute_mass_above(self, zeta: FloatArray) -> FloatArray:
        """Return the mass strictly above each `zeta`, made exactly monotone in `zeta`."""
        if self._is_discrete:
            return self._compute_atom_mass_above(self._move_off_atoms(zeta))
        results = self._solve_survival(self._move_off_atoms(zeta))
        # The mass is the imaginary part of a potential whose derivative is m.
        max_m = np.abs(results["m"]).max(initial=0.0)
        propagated_error = min(max_m * self.scale * self.location_error, 1e-6)
        tolerance = 1e-9 + 100 * self.mass_error + 10 * propagated_error

        order = np.argsort(zeta, kind="stable")
        masses = results["mass_above"]
        sorted_zeta, sorted_masses = zeta[order], masses[order]
        monotone_masses = np.minimum.accumulate(sorted_masses).clip(0, self.rank)
        # A mass may exceed an earlier one by the tolerance, or if rounding could swap their points.
        distinct_zeta = sorted_zeta - 100 * self._estimate_zeta_error(sorted_zeta)
        max_masses = np.r_[self.rank, monotone_masses][np.searchsorted(sorted_zeta, distinct_zeta)]
        if not ((sorted_masses < max_masses + tolerance) & (sorted_masses > -tolerance)).all():
            raise NotResolved(
                f"the CDF of the free convolution is not monotone to within {tolerance:.2g}"
            )
        masses[order] = monotone_masses
        return np.asarray(masses)

    def _compute_quantiles(self, masses_above: FloatArray) -> FloatArray:
        """Return the least zeta with at most each of `masses_above` above it."""
        zeta = np.full(len(masses_above), np.nan)
        if self._zeta_atoms:
            indices = np.searchsorted(-self._masses_above_atoms, -masses_above - self.mass_error)
            indices = indices.clip(0, len(self._zeta_atoms) - 1)
            excess = masses_above - self._masses_above_atoms[indices]
            is_in_jump = (excess >= -self.mass_error) & (excess < self._atom_masses[indices])
            is_at_atom = self._is_discrete | is_in_jump
            zeta[is_at_atom] = self._atom_locations[indices[is_at_atom]]
        if self.rank < 1:
            zeta[masses_above >= self.rank] = -np.inf
        is_continuous = np.isnan(zeta)
        if is_continuous.any():
            min_mass, max_mass = self.mass_error + 3e-14, self.rank - self.mass_error - 3e-14
            targets = masses_above[is_continuous].clip(min_mass, max_mass)
            zeta[is_continuous] = self.system.solve_task(QUANTILE, targets)["zeta"]
        return zeta


def _find_bands(
    evaluate: Callable[[FloatArray], _GridValues],
    quantiles: FloatArray,
    width: float,
    mass_error: float,
    location_error: float,
) -> list[Band]:
    """Return the bands of a law of scale `width`, by adaptive refinement of a grid.

    The grid starts from `quantiles`. An interval is divided if it contains an edge, or if its mass
    disagrees with the trapezoidal rule, which indicates a hidden band or a hidden gap. `evaluate`
    returns the law's values at grid points. The tolerances grow with `mass_error` and
    `location_error`, the rounding errors of its masses and of its points.
    """
    quantiles = np.unique(quantiles[np.isfinite(quantiles)])
    distances = max(width, quantiles[-1] - quantiles[0]) * _OUTER_DISTANCES
    grid = np.unique(np.r_[quantiles[0] - distances, quantiles, quantiles[-1] + distances])
    values = evaluate(grid)
    min_mass = 1e-11 + 100 * mass_error
    while True:
        is_in_band, density, mass_above = values
        lengths, masses = np.diff(grid), -np.diff(mass_above)
        trapezoidal_masses = lengths * (density[1:] + density[:-1]) / 2
        tolerance = np.where(is_in_band[1:], max(min_mass, 1e-7), min_mass)
        tolerance += 0.02 * masses + 10 * location_error * np.minimum(density[1:], density[:-1])
        has_edge = is_in_band[1:] != is_in_band[:-1]
        should_split = has_edge | (np.abs(masses - trapezoidal_masses) > tolerance)
        should_split &= lengths > 2e-15 * (np.abs(grid[1:]) + 0.1 * width)
        if not should_split.any():
            break
        if len(grid) > _MAX_GRID_SIZE:
            raise NotResolved(
                f"the support is too irregular to find its bands with {_MAX_GRID_SIZE:,} points"
            )
        new_points = (grid[:-1, None] + lengths[:, None] * _SPLIT_FRACTIONS)[should_split].ravel()
        order = np.argsort(np.r_[grid, new_points])
        grid = np.r_[grid, new_points][order]
        columns = zip(values, evaluate(new_points), strict=True)
        values = _GridValues(*(np.r_[old, new][order] for old, new in columns))
    logger.debug("Located the edges of the support on a grid of %d points", len(grid))
    return _extract_bands(grid, values, width, min_mass)


def _extract_bands(
    grid: FloatArray, values: _GridValues, width: float, min_mass: float
) -> list[Band]:
    """Return the intervals of `grid` that `values` mark as bands, without rounding artifacts.

    A point within rounding of an edge or an atom may be misclassified. So bands with less than
    `min_mass` are dropped, and gaps of a similar length relative to the law's scale `width` are
    closed.
    """
    transitions = np.flatnonzero(np.diff(np.r_[False, values.is_in_band, False])).reshape(-1, 2)
    edges = np.r_[-math.inf, (grid[1:] + grid[:-1]) / 2, math.inf][transitions]
    enclosing_indices = (transitions - [1, 0]).clip(0, len(grid) - 1)
    masses = -np.diff(values.mass_above[enclosing_indices])[:, 0]
    bands: list[Band] = []
    for low, high in edges[masses >= min(min_mass, masses.max(initial=0.0))].tolist():
        if bands and low - bands[-1][1] < min_mass * (width + abs(low)):
            low = bands.pop()[0]
        bands.append((low, high))
    return bands
