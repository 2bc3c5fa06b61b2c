"""The kernel E f(u) f(v) for every pair of positions, whose preactivations u and v are normal.

By Mehler's formula the kernel is a power series in the correlation of u and v. Its coefficients are
products of the Hermite coefficients of f. After the first few terms these decay as a power law,
whose exponent depends on whether f has a kink or a jump.
"""

import math
from functools import cached_property

import numpy as np
from scipy import special

from isometry.array_types import FloatArray
from isometry.network.activation_function import ActivationFunction
from isometry.theory.activation_moments import build_activation_map, clip_log_variance
from isometry.theory.covariance.groups import Gram, build_outer_gram, to_correlations
from isometry.theory.preactivation import build_normal_rule, list_coarse_breakpoints

_TERM_COUNT = 24  # Hermite terms that are computed; the rest follow the power law


class ActivationKernel:
    """Expectations over preactivations with the covariance exp(`log_mean_square`) * `gram`.

    Arrays have a row for each position group and a column for each quadrature node. A small
    `excess_kurtosis` corrects the single-position expectations by an Edgeworth series.

    Attributes:
        log_mean_square: The argument, clipped to the range outside which phi is a power law.
        log_extrapolation: What that power law adds to ln E phi^2 beyond the clipped value.
        z_scores: The standardized quadrature nodes.
        masses: Their probability masses.
        inputs: The preactivations at the nodes.
    """

    def __init__(
        self,
        activation: ActivationFunction,
        log_mean_square: float,
        gram: Gram,
        excess_kurtosis: float = 0.0,
    ) -> None:
        self._activation = activation
        self._correlations = to_correlations(gram)[:-1]
        self.log_mean_square = clip_log_variance(log_mean_square)
        self.log_extrapolation = 0.0
        if log_mean_square != self.log_mean_square:
            compute_moments = build_activation_map(activation)
            self.log_extrapolation = (
                compute_moments(log_mean_square).log_mean_square
                - compute_moments(self.log_mean_square).log_mean_square
            )
        stds = np.sqrt(math.exp(self.log_mean_square) * gram[-1].clip(1e-100))[:, None]
        self.z_scores, self.masses = build_normal_rule(list_coarse_breakpoints(activation) / stds)
        squares = self.z_scores**2
        fourth_hermite = squares * (squares - 6) + 3
        self._corrected_masses = self.masses * (1 + excess_kurtosis / 24 * fourth_hermite)
        self.inputs = stds * self.z_scores
        activation.validate_resolved(self.inputs, self.masses)

    @cached_property
    def outputs(self) -> FloatArray:
        """phi at the `inputs`."""
        return self._activation.function(self.inputs)

    @cached_property
    def derivatives(self) -> FloatArray:
        """phi' at the `inputs`."""
        return self._activation.compute_derivative(self.inputs)

    def compute_mean(self, values: FloatArray) -> FloatArray:
        """Return, for each group, the mean of the function with these `values` at the `inputs`."""
        return np.asarray(np.vecdot(self._corrected_masses, values))

    def compute_spread(self, squares: FloatArray) -> float:
        """Return the median over the groups of the relative variance of `squares`."""
        means = self.compute_mean(squares).clip(1e-150)
        return float(np.median(self.compute_mean((squares / means[:, None] - 1) ** 2)))

    def compute_gram(self, values: FloatArray, may_jump: bool = False) -> Gram:
        """Return E f(u) f(v) for the function f that has these `values` at the `inputs`.

        `may_jump` selects the slower decay of the series for a discontinuous f.
        """
        coefficients = np.vecdot(self._weighted_hermite_polynomials, values)
        mean_squares = np.vecdot(self.masses, values**2)
        series = np.zeros((len(mean_squares), len(mean_squares)))
        for row in coefficients[::-1]:
            series *= self._correlations
            series += row[:, None] * row
        remainder = np.sqrt((mean_squares - (coefficients**2).sum(axis=0)).clip(0))
        kink_tail, jump_tail = self._series_tails
        series += np.outer(remainder, remainder) * (jump_tail if may_jump else kink_tail)
        corrections = self.compute_mean(values**2).clip(0) / mean_squares.clip(1e-300)
        return np.vstack([series, mean_squares]) * build_outer_gram(np.sqrt(corrections))

    @cached_property
    def _weighted_hermite_polynomials(self) -> FloatArray:
        """The orthonormal Hermite polynomials at the `z_scores`, times the `masses`."""
        table = [self.masses, self.masses * self.z_scores]
        for degree in range(1, _TERM_COUNT - 1):
            unnormalized = self.z_scores * table[degree] - math.sqrt(degree) * table[degree - 1]
            table.append(unnormalized / math.sqrt(degree + 1))
        return np.array(table)

    @cached_property
    def _series_tails(self) -> tuple[FloatArray, FloatArray]:
        """The sums of c^k / k^p over the omitted k, for p = 5/2 and 3/2, scaled to 1 at c = 1."""
        decay = -_TERM_COUNT * np.log(self._correlations.clip(1e-3))
        jump_tail = np.exp(-decay) - np.sqrt(math.pi * decay) * special.erfc(np.sqrt(decay))
        return np.exp(-decay) - 2 * decay * jump_tail, jump_tail
