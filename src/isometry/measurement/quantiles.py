"""The distribution of the singular values that a block Gauss rule of their squares implies.

A converged node is an atom. The other nodes form clusters, one for each Lanczos step, so their own
CDF would be a staircase. They are reduced to a scalar Gauss rule with the same moments. By the
Chebyshev-Markov-Stieltjes inequalities, the CDF reaches each partial sum of that rule's weights
between two adjacent nodes. The estimate places it halfway, which is accurate to second order for a
smooth density, and averages the rules of several orders.

That estimate blurs a narrow peak inside the bulk. The block nodes of such a peak oscillate around
it as the number of steps grows, so for that case the block rules of several orders are averaged.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from isometry.array_types import FloatArray
from isometry.laws.quadrature import compute_gauss_rule
from isometry.linalg.lanczos import LanczosQuadrature, LanczosStep, compute_quadrature

_AVERAGED_RULE_COUNT = 3
_AVERAGED_BLOCK_RULE_COUNT = 10  # each costs an eigendecomposition
# For a smooth density, adjacent weights of a Gauss rule and adjacent spacings of its nodes differ
# by less than this factor. A larger weight indicates a peak, and a larger spacing a gap.
_MAX_SMOOTH_RATIO = 2.0


class CdfEstimate(NamedTuple):
    """A piecewise linear CDF.

    Attributes:
        values: The knots, in ascending order. An atom is a repeated knot.
        probabilities: The CDF at each knot.
        max_cell_mass: The largest mass that the quadrature does not subdivide, except for atoms
            that have converged. It bounds the error of the CDF.
        peak_mass: The largest excess of such a mass over the mean of its two neighbors, which is
            about the mass of a peak that is narrower than its cell.
    """

    values: FloatArray
    probabilities: FloatArray
    max_cell_mass: float = 0.0
    peak_mass: float = 0.0

    def compute_quantiles(self, count: int) -> FloatArray:
        """Return `count` evenly spaced quantiles, of which the last is the largest value."""
        quantiles = np.interp((np.arange(count) + 0.5) / count, self.probabilities, self.values)
        quantiles[-1] = self.values[-1]
        return quantiles


def estimate_cdf(quadrature: LanczosQuadrature, order: int) -> CdfEstimate:
    """Return the CDF of the singular values from `quadrature`, which resolves `order` clusters."""
    values = np.sqrt(quadrature.nodes.clip(0))
    masses = quadrature.masses
    is_atom = quadrature.is_converged | (masses == 0)

    def count_clusters() -> int:
        return math.ceil(min(1.0, order / len(values)) * np.count_nonzero(~is_atom))

    max_cell_mass = peak_mass = 0.0
    support = values[~is_atom]
    if len(support):
        nodes, weights = _compute_scalar_rule(support, masses[~is_atom], count_clusters())
        max_cell_mass = float(weights.max())
        peak_mass = float(np.max(weights[1:-1] - (weights[:-2] + weights[2:]) / 2, initial=0))
        # The block nodes locate a peak more precisely than its cell does.
        windows = sliding_window_view(np.pad(weights, 2, mode="reflect"), 5)
        is_peak = weights > _MAX_SMOOTH_RATIO * np.median(windows, axis=1)
        is_atom |= is_peak[np.searchsorted((nodes[:-1] + nodes[1:]) / 2, values)]

    node_counts = range(count_clusters(), count_clusters() * 2 // 3, -1)[:_AVERAGED_RULE_COUNT]
    curves = [_interpolate_rule(values[~is_atom], masses[~is_atom], count) for count in node_counts]
    curves = [(knots.clip(support[0], support[-1]), sums) for knots, sums in curves]
    knots = np.unique(np.concatenate([values, *(curve_knots for curve_knots, _ in curves)]))
    continuous_part = sum(np.interp(knots, *curve) / len(curves) for curve in curves)
    atom_sums = np.r_[0.0, np.cumsum(masses[is_atom])]
    limits = [
        continuous_part + atom_sums[values[is_atom].searchsorted(knots, "left")],
        continuous_part + atom_sums[values[is_atom].searchsorted(knots, "right")],
    ]
    probabilities = np.stack(limits, axis=1).ravel()
    return CdfEstimate(np.repeat(knots, 2), probabilities, max_cell_mass, peak_mass)


def average_block_rules(steps: Sequence[LanczosStep]) -> CdfEstimate:
    """Return the mean CDF of the singular values under the longest block rules of `steps`."""
    step_counts = range(len(steps), len(steps) * 2 // 3, -1)[:_AVERAGED_BLOCK_RULE_COUNT]
    rules = [compute_quadrature(steps[:count]) for count in step_counts]
    nodes, masses = np.concatenate([(rule.nodes, rule.masses) for rule in rules], axis=1)
    order = np.argsort(nodes)
    masses = masses[order] / len(rules)
    return CdfEstimate(np.sqrt(nodes[order].clip(0)), np.cumsum(masses) - masses / 2)


def _compute_scalar_rule(
    values: FloatArray, masses: FloatArray, node_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return the roots of the Gauss nodes for `masses` at the squares of `values`, and weights."""
    # With this tolerance, the iteration stops only if there are fewer distinct values than nodes.
    nodes, weights = compute_gauss_rule(
        values**2, masses, node_count, length_scale=values[-1] ** 2 or 1.0, tolerance=0.0
    )
    return np.sqrt(nodes.clip(0)).clip(values[0], values[-1]), weights


def _interpolate_rule(
    values: FloatArray, masses: FloatArray, node_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return the knots and the values of a CDF that spreads each Gauss weight over its cell."""
    nodes, weights = _compute_scalar_rule(values, masses, node_count)
    half_spacings = np.pad(np.diff(nodes) / 2, 1, mode="edge") if len(nodes) > 1 else np.zeros(2)
    below, above = half_spacings[:-1], half_spacings[1:]
    lower_bounds = nodes - np.minimum(below, _MAX_SMOOTH_RATIO * above)
    upper_bounds = nodes + np.minimum(above, _MAX_SMOOTH_RATIO * below)
    knots = np.c_[lower_bounds, upper_bounds].ravel()
    knots[0] = min(knots[0], values[0])
    knots[-1] = max(knots[-1], values[-1])
    sums = np.cumsum(weights)
    return np.maximum.accumulate(knots), np.c_[sums - weights, sums].ravel()
