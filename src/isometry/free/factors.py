"""The description of a free product: its closed-form factors, tabulated laws and residual blocks.

Let m = E t / (z - t), and let h = 1 / S be the reciprocal of the S-transform. The law of a free
product solves z = (1 + m) / m times the product of the h of its factors. The power series of log h
gives the product's moments without solving that equation.

A dimension is relative to that of the whole product. A `spread` is the squared coefficient of
variation of a law, which is its variance over its squared mean.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from isometry.array_types import FloatArray
from isometry.laws.series import (
    compose_series,
    compute_series_exp,
    compute_series_log,
    invert_series,
    multiply_series,
    to_free_cumulants,
)
from isometry.laws.table import Table


@dataclass(frozen=True, eq=False)
class TabulatedLaw:
    """A law without mass at 0, normalized to mean 1, whose table is built on first use.

    Attributes:
        spread: The squared coefficient of variation.
        build_table: A function that returns the logarithmic table.
        compute_cumulants: A function from a count to the free cumulants, if they are known more
            accurately than the table gives them, as for a heavy tail.
    """

    spread: float
    build_table: Callable[[], Table]
    compute_cumulants: Callable[[int], FloatArray] | None = None
    factor_count = 1.0

    @cached_property
    def table(self) -> Table:
        """The logarithmic table of the law."""
        return self.build_table()

    @property
    def atoms(self) -> list[tuple[float, float]]:
        """The pair (ln t, mass) of each atom."""
        return self.table.centered_atoms

    def compute_log_h_series(self, term_count: int) -> FloatArray:
        """Return `term_count` Taylor coefficients of log h(u), from h = R(g) and u = g R(g)."""
        if self.compute_cumulants is not None:
            r_transform = self.compute_cumulants(term_count)
        else:  # central moments avoid cancellation for a narrow law
            log_points, masses = self.table.quadrature_rule
            deviations = np.expm1(log_points - self.table.center)
            central_moments = masses @ np.vander(deviations, term_count + 1, increasing=True)
            r_transform = np.r_[1.0, to_free_cumulants(central_moments)[1:]]
        log_r = compute_series_log(r_transform)
        return compose_series(log_r, invert_series(-log_r)[:-1])


@dataclass(frozen=True, eq=False)
class ResidualBlockLaw:
    """The law of (I + A)^T (I + A), normalized to mean 1, where `branch` is the law of A^T A."""

    branch: Product

    @property
    def log_mean(self) -> float:
        """The logarithm of the mean before the normalization."""
        return float(np.logaddexp(0.0, self.branch.log_scale))

    @property
    def _mean_fractions(self) -> tuple[float, float]:
        """The fractions of the mean that come from the branch and from the identity."""
        log_mean = self.log_mean
        return math.exp(self.branch.log_scale - log_mean), math.exp(-log_mean)

    @property
    def spread(self) -> float:
        """The squared coefficient of variation."""
        branch_fraction, skip_fraction = self._mean_fractions
        return 2 * branch_fraction * skip_fraction + branch_fraction**2 * self.branch.spread

    @property
    def factor_count(self) -> float:
        """The number of ordinary factors that have the same rounding error as this block.

        It is large for a strong and nearly isometric branch, where the block's equation cancels.
        """
        nested_count = sum(
            factor.count * factor.law.factor_count
            for factor in self.branch.factors
            if isinstance(factor.law, ResidualBlockLaw)
        )
        is_strong = self.branch.log_scale > 0 and self.spread
        return nested_count + (max(1.0, self.spread**-0.5) if is_strong else 1.0)

    @property
    def atoms(self) -> list[tuple[float, float]]:
        """The pair (ln t, mass) of the one possible atom: where A and A^T both vanish."""
        mass = 1 - 2 * self.branch.rank
        return [(-self.log_mean, mass)] if mass > 0 else []

    def compute_log_h_series(self, term_count: int) -> FloatArray:
        """Return `term_count` Taylor coefficients of log h(u).

        With u = c + m_A, the block satisfies u (1 + u) / h = c (1 + c) = m_A (1 + m_A) / h_A(m_A).
        """
        one, u = np.eye(term_count + 1)[:2]
        branch_fraction, skip_fraction = self._mean_fractions
        log_one_plus_u = compute_series_log(one + u)
        log_branch_ratio = self.branch.compute_log_h_series(term_count + 1) - log_one_plus_u
        m_a = branch_fraction * u
        for _ in range(term_count):  # each fixed-point iteration makes one more coefficient exact
            log_ratio = compose_series(log_branch_ratio, m_a) + compute_series_log(one + u - m_a)
            log_c_over_u = -compute_series_log(
                skip_fraction * one + branch_fraction * compute_series_exp(log_ratio)
            )
            m_a = branch_fraction * multiply_series(u, compute_series_exp(log_ratio + log_c_over_u))
        return (log_one_plus_u - log_c_over_u - compute_series_log(one + u - m_a))[:term_count]


@dataclass(frozen=True)
class Factor:
    """A `law` that occurs `count` times in a product, on a space of the relative `dimension`."""

    law: TabulatedLaw | ResidualBlockLaw
    count: float
    dimension: float


@dataclass
class Product:
    """A free product of laws of mean 1, multiplied by exp(`log_scale`).

    Attributes:
        log_scale: The logarithm of the product's mean.
        wishart_exponents: The closed-form factors: a map from a relative dimension a to the
            exponent of 1 + m / a in h.
        factors: The factors that have no closed form.
        smooth_spread: The coefficient of m in log h, from infinitely many factors that are each
            close to the identity.
        sparse_spread: The coefficient of m / (1 + m) in log h, from infinitely many projections
            that each remove few directions.
    """

    log_scale: float = 0.0
    wishart_exponents: dict[float, float] = field(default_factory=dict)
    factors: list[Factor] = field(default_factory=list)
    smooth_spread: float = 0.0
    sparse_spread: float = 0.0

    def add_wishart(self, rows: float, count: float) -> None:
        """Multiply by `count` laws of W^T W, for W with independent entries and relative `rows`."""
        exponent = self.wishart_exponents.pop(rows, 0.0) + count
        if abs(exponent) > 1e-13 * abs(count):
            self.wishart_exponents[rows] = exponent

    def add_projection(self, dimension: float, rank: float, count: float) -> None:
        """Multiply by `count` Haar-random projections from `dimension` onto `rank` directions."""
        if rank != dimension:
            self.add_wishart(rank, count)
            self.add_wishart(dimension, -count)

    def add_product(self, other: Product, count: float = 1.0) -> None:
        """Multiply by `count` free copies of `other`."""
        self.log_scale += count * other.log_scale
        self.smooth_spread += count * other.smooth_spread
        self.sparse_spread += count * other.sparse_spread
        for rows, exponent in other.wishart_exponents.items():
            self.add_wishart(rows, count * exponent)
        self.factors += [replace(factor, count=count * factor.count) for factor in other.factors]

    def restrict_to_top(self, fraction: float) -> Product:
        """Return the law of the largest `fraction` of the eigenvalues. The others must be 0."""
        product = Product(
            self.log_scale - math.log(fraction),
            {rows / fraction: exponent for rows, exponent in self.wishart_exponents.items()},
            [replace(factor, dimension=factor.dimension / fraction) for factor in self.factors],
        )
        product.add_projection(1.0, 1 / fraction, 1.0)
        return product

    @property
    def rank(self) -> float:
        """The fraction of the eigenvalues that are nonzero."""
        return min([1.0, *self.wishart_exponents, *(factor.dimension for factor in self.factors)])

    @property
    def spread(self) -> float:
        """The squared coefficient of variation, which adds over free factors."""
        spread = math.fsum(exponent / rows for rows, exponent in self.wishart_exponents.items())
        spread += self.smooth_spread + self.sparse_spread
        spread += sum(
            factor.count * factor.law.spread / factor.dimension for factor in self.factors
        )
        return max(0.0, spread)

    @property
    def factor_count(self) -> float:
        """The effective number of factors, which determines the rounding error."""
        wishart_count = sum(map(abs, self.wishart_exponents.values()))
        return wishart_count + sum(
            factor.count * factor.law.factor_count for factor in self.factors
        )

    def compute_log_h_series(self, term_count: int) -> FloatArray:
        """Return `term_count` Taylor coefficients of log h(m), without the scale."""
        orders = np.arange(term_count)
        series = np.zeros(term_count)
        series[1:] = -self.sparse_spread * (-1.0) ** orders[1:]
        series[1:2] += self.smooth_spread
        for rows, exponent in self.wishart_exponents.items():
            series[1:] -= exponent * (-1 / rows) ** orders[1:] / orders[1:]
        for factor in self.factors:
            factor_series = factor.law.compute_log_h_series(term_count)
            series += factor.count * factor_series / factor.dimension**orders
        return series
