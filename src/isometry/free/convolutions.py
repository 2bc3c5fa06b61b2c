"""The laws of a free product and of a free sum.

Densities and quantiles come from the solver. Moments and free cumulants come from power series.
"""

import math
from collections import Counter
from functools import cached_property

import numpy as np

from isometry.array_types import FloatArray
from isometry.errors import NotResolved
from isometry.free.factors import Product
from isometry.free.solved_law import FactorAtoms, SolvedLaw, combine_atoms
from isometry.free.solver import TRANSFORM
from isometry.free.system import EquationSystem, build_product_system, build_sum_system
from isometry.laws.base import Law
from isometry.laws.derived import ExpTransformed
from isometry.laws.series import compute_series_exp, compute_series_log, invert_series, to_moments
from isometry.laws.table import Table


class LogSingularValues(SolvedLaw):
    """The law of ln s, where the eigenvalue t = s^2 has the law of `product`."""

    def __init__(self, product: Product) -> None:
        super().__init__(
            shift=product.log_scale,
            scale=2.0,
            rank=product.rank,
            factor_count=product.factor_count,
            zeta_magnitude=1.0,
        )
        self.product = product

    @cached_property
    def system(self) -> EquationSystem:
        return build_product_system(self.product)

    @cached_property
    def _zeta_atoms(self) -> dict[float, float]:
        # An atom is a pole of m, so there is none if h is unbounded in m, as for a Wishart factor.
        product = self.product
        exponents = product.wishart_exponents.items()
        total_exponent = math.fsum(product.wishart_exponents.values())
        if product.smooth_spread or total_exponent > 1e-9 * (1 + product.factor_count):
            return {}
        factors = [
            FactorAtoms(factor.law.atoms, factor.count, factor.dimension)
            for factor in product.factors
        ]
        # The closed-form factors contribute one atom, from the limit of their h at a large m.
        log_dimensions = math.fsum(exponent * math.log(rows) for rows, exponent in exponents)
        dimensions = math.fsum(exponent * rows for rows, exponent in exponents)
        return combine_atoms(
            factors,
            location=product.sparse_spread - log_dimensions,
            mass=1 - product.sparse_spread + dimensions,
        )


class FreeProduct(ExpTransformed):
    """The eigenvalue law of `product`, with its moments and Stieltjes transform in closed form."""

    log_law: LogSingularValues

    def __init__(self, product: Product) -> None:
        super().__init__(LogSingularValues(product), 2.0)
        self.product = product

    def _compute_mean_power(self, orders: FloatArray | int) -> FloatArray:
        """Return the mean raised to the powers `orders`."""
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(orders * self.product.log_scale))

    def _compute_moment(self, order: int) -> float:
        """Return moment `order` by Lagrange inversion of m = (1 + m) h(m) / z in 1 / z."""
        with np.errstate(all="ignore"):
            one_plus_m = np.r_[1.0, 1.0, np.zeros(order)][:order]
            log_ratio = self.product.compute_log_h_series(order) + compute_series_log(one_plus_m)
            normalized_moment = compute_series_exp(order * log_ratio)[-1] / order
            moment = np.exp(np.log(normalized_moment) + order * self.product.log_scale)
        return math.inf if np.isnan(moment) else float(moment)

    def var(self) -> float:
        variance = self._compute_free_cumulants(2)[1] if self.product.spread else 0.0
        return math.inf if np.isnan(variance) else float(variance)

    def _compute_free_cumulants(self, count: int) -> FloatArray:
        """Return the first `count` Taylor coefficients of R(g) = h(m), where m = g h(m)."""
        with np.errstate(all="ignore"):
            cumulants = invert_series(self.product.compute_log_h_series(count))[1:]
            return np.asarray(cumulants * self._compute_mean_power(np.arange(1, count + 1)))

    def _compute_stieltjes(self, z: FloatArray) -> FloatArray:
        z = np.where(z == 0, 1e-100j * self._compute_mean_power(1), z)
        zeta = np.log(z) - self.product.log_scale
        rank_plus_m = self.log_law.system.solve_task(TRANSFORM, zeta)["rank_plus_m"]
        if self.product.rank == 1 and not rank_plus_m.all():
            raise NotResolved(
                f"z={z[rank_plus_m == 0][0]:.3g} is too far into the tail at 0 "
                "for the Stieltjes transform to be resolved"
            )
        return np.asarray(-(1 - self.product.rank + rank_plus_m) / z)


class FreeSum(SolvedLaw):
    """The law of a free sum. `summands` maps each law to its count; one must not be a constant."""

    def __init__(self, summands: Counter[Law]) -> None:
        self.summands = summands
        tables = [(law.table, count) for law, count in summands.items()]
        self._nonconstant_tables = [
            (table, count) for table, count in tables if table.high > table.low
        ]
        widths = [
            math.sqrt(count) * _estimate_width(table) for table, count in self._nonconstant_tables
        ]
        self._width = max(min(widths), 1e-24 * max(widths))
        centers = [count * table.center for table, count in tables]
        super().__init__(
            shift=sum(centers),
            scale=1.0,
            rank=1.0,
            factor_count=summands.total(),
            zeta_magnitude=self._width + sum(map(abs, centers)),
        )

    @cached_property
    def system(self) -> EquationSystem:
        return build_sum_system(self._nonconstant_tables, self._width)

    @cached_property
    def _zeta_atoms(self) -> dict[float, float]:
        factors = [
            FactorAtoms(table.centered_atoms, count, 1.0)
            for table, count in self._nonconstant_tables
        ]
        return combine_atoms(factors, location=0.0, mass=1.0)

    def _compute_free_cumulants(self, count: int) -> FloatArray:
        cumulants = [copies * law.free_cumulants(count) for law, copies in self.summands.items()]
        return np.sum(cumulants, axis=0)

    def _compute_moment(self, order: int) -> float:
        return float(to_moments(self._compute_free_cumulants(order))[-1])

    def var(self) -> float:
        return sum(count * law.var() for law, count in self.summands.items())

    def _compute_stieltjes(self, z: FloatArray) -> FloatArray:
        zeta = z - self.shift
        is_far = np.abs(zeta) > self._max_zeta  # there G = 1 / zeta to rounding
        cauchy = self.system.solve_task(TRANSFORM, np.where(is_far, 1j * self._width, zeta))["m"]
        return -np.divide(1, zeta, out=cauchy, where=is_far)


def _estimate_width(table: Table) -> float:
    """Return a scale of `table` that is robust to a heavy tail and to a heavy atom.

    It is the 80th percentile of the nonzero distances from the center.
    """
    points, masses = table.quadrature_rule
    distances = np.abs(points - table.center)
    order = np.argsort(distances)
    cumulative_masses = np.cumsum(np.where(distances > 0, masses, 0.0)[order])
    return float(distances[order][np.searchsorted(cumulative_masses, 0.8 * cumulative_masses[-1])])
