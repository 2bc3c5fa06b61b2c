"""Laws derived from laws of logarithms: their exponentials and their mixtures.

Spectra are computed for ln s, which does not overflow at any depth. An atom at -inf holds the
singular values that are 0.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
lazy from scipy.optimize.elementwise import find_root

from isometry.array_types import FloatArray
from isometry.laws.base import Band, Law
from isometry.laws.table import Table
lazy from isometry.laws.cauchy import compute_cauchy_transform  # importing it loads Numba


class ExpTransformed(Law):
    """The law of x = exp(`exponent` * y), where y has the law `log_law` and `exponent` > 0."""

    def __init__(self, log_law: Law, exponent: float) -> None:
        self.log_law = log_law
        self.exponent = exponent
        self.mass_error = log_law.mass_error

    def _to_x(self, y: FloatArray | float) -> FloatArray:
        with np.errstate(over="ignore"):
            return np.exp(self.exponent * np.asarray(y))

    def _to_y(self, x: FloatArray) -> FloatArray:
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(np.maximum(x, 0.0)) / self.exponent)

    @property
    def _zero_mass(self) -> float:
        """The mass of the exact zeros, without the values that only underflow to 0."""
        return self.log_law.atoms.get(-math.inf, 0.0)

    @cached_property
    def atoms(self) -> dict[float, float]:
        atoms: dict[float, float] = {}
        for y, mass in self.log_law.atoms.items():
            x = float(self._to_x(y))
            atoms[x] = atoms.get(x, 0.0) + mass
        return atoms

    @cached_property
    def bands(self) -> list[Band]:
        return [
            (float(self._to_x(low)), float(self._to_x(high))) for low, high in self.log_law.bands
        ]

    def _pdf(self, x: FloatArray) -> FloatArray:
        density_of_log = self.log_law.pdf(self._to_y(x)) / self.exponent
        with np.errstate(over="ignore"):
            density = density_of_log / np.where(x > 0, x, 1.0)
        return np.asarray(np.minimum(density, np.finfo(float).max))

    def _cdf(self, x: FloatArray) -> FloatArray:
        return np.where(x < 0, 0.0, self.log_law.cdf(self._to_y(x)))

    def _sf(self, x: FloatArray) -> FloatArray:
        return np.where(x < 0, 1.0, self.log_law.sf(self._to_y(x)))

    def _ppf(self, q: FloatArray) -> FloatArray:
        return self._to_x(self.log_law.ppf(q))

    @cached_property
    def log_table(self) -> Table:
        return self.log_law.to_table(self.exponent, logarithmic=True)

    @cached_property
    def _quadrature_rule(self) -> tuple[FloatArray, FloatArray]:
        log_points, masses = self.log_table.quadrature_rule
        with np.errstate(over="ignore"):
            points = np.r_[0.0, np.exp(log_points)]
        return points, np.r_[self._zero_mass, (1 - self._zero_mass) * masses]

    def _compute_moment(self, order: int) -> float:
        log_points, masses = self.log_table.quadrature_rule
        log_max = self.log_table.high
        scaled_moment = (1 - self._zero_mass) * masses @ np.exp(order * (log_points - log_max))
        return float(np.exp(order * log_max + np.log(scaled_moment)))

    def var(self) -> float:
        return super().var() if self.moment(2) < math.inf else math.inf

    def _compute_stieltjes(self, z: FloatArray) -> FloatArray:
        z = np.where(z == 0, 1e-300j, z)
        cauchy_transform = compute_cauchy_transform(self.log_table, z)
        return -(1 - self._zero_mass) * cauchy_transform - self._zero_mass / z


class Mixture(Law):
    """A mixture of laws of ln s, given as `components` (weight, law), with `zero_mass` at -inf.

    The weights and `zero_mass` sum to 1.
    """

    def __init__(self, components: Sequence[tuple[float, Law]], zero_mass: float = 0.0) -> None:
        self.components = components
        self.zero_mass = zero_mass
        self.mass_error = max(law.mass_error for _, law in components)
        self.location_error = max(law.location_error for _, law in components)

    @cached_property
    def atoms(self) -> dict[float, float]:
        atoms = {-math.inf: self.zero_mass} if self.zero_mass else {}
        for weight, law in self.components:
            for location, mass in law.atoms.items():
                atoms[location] = atoms.get(location, 0.0) + weight * mass
        return dict(sorted(atoms.items()))

    @cached_property
    def bands(self) -> list[Band]:
        bands: list[Band] = []
        for low, high in sorted(band for _, law in self.components for band in law.bands):
            if bands and low <= bands[-1][1]:
                bands[-1] = (bands[-1][0], max(high, bands[-1][1]))
            else:
                bands.append((low, high))
        return bands

    def _pdf(self, x: FloatArray) -> FloatArray:
        return np.asarray(sum(weight * law.pdf(x) for weight, law in self.components))

    def _cdf(self, x: FloatArray) -> FloatArray:
        cdf = self.zero_mass + sum(weight * law.cdf(x) for weight, law in self.components)
        return np.minimum(cdf, 1.0)

    def _ppf(self, q: FloatArray) -> FloatArray:
        quantiles = np.full(len(q), -math.inf)
        is_finite = q > self._mass_at_minus_inf
        if not is_finite.any():
            return quantiles
        # Conditioned on being finite, a quantile is bracketed by those of the components.
        conditional_q = (q[is_finite] - self._mass_at_minus_inf) / (1 - self._mass_at_minus_inf)
        bounds = [
            law.ppf(1 - (1 - conditional_q) * law.sf(-math.inf)) for _, law in self.components
        ]
        low, high = np.nan_to_num([np.min(bounds, 0), np.max(bounds, 0)], neginf=-1e99)
        root = find_root(
            lambda x, probability: self.cdf(x) - probability,
            (low, high),
            args=(q[is_finite],),
            tolerances={"xrtol": 1e-13, "xatol": 1e-13},
        )
        # The search fails if rounding puts the root just outside the bracket, or if there is an
        # atom at the bracket's lower end.
        nearest_bound = np.where(root.f_bracket[0] >= 0, low, high)
        quantiles[is_finite] = np.where(root.success, root.x, nearest_bound)
        return quantiles
