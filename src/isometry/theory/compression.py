"""Compression of thousands of distinct layers into a few layers with fractional counts.

A Jacobian factor is a smooth function of its layer's ln variance. A sum over layers is therefore an
integral against their empirical measure, which Gauss rules for that measure evaluate at a few nodes
(Golub and Welsch, 1969).
"""

import math

import numpy as np
from numpy.polynomial import polynomial
lazy from scipy.optimize import nnls

from isometry.array_types import FloatArray
from isometry.laws.quadrature import compute_gauss_rule

# On a panel of this width in ln variance, this many nodes integrate a factor to the tolerance.
_PANEL_WIDTH = 4.0
_MAX_NODES_PER_PANEL = 12
_TOLERANCE = 1e-13
# In the plane, polynomials of this degree are integrated exactly on square cells of this side.
_CELL_SIDE = 2.0
_POLYNOMIAL_DEGREE = 12


def compress_points(
    points: FloatArray, counts: FloatArray, refine_ends: bool
) -> tuple[FloatArray, FloatArray]:
    """Return a few nodes and counts that sum smooth functions as `points` and `counts` do.

    `refine_ends` grades the panels toward both ends of the range, which determine the tail
    probability that a derivative is 0.
    """
    points, inverse = np.unique(points, return_inverse=True)
    counts = np.bincount(inverse, counts)
    if len(points) <= 3:
        return points, counts
    span = points[-1] - points[0]
    boundaries = np.linspace(points[0], points[-1], math.ceil(span / _PANEL_WIDTH) + 1)[1:-1]
    if refine_ends:
        offsets = np.r_[min(span, _PANEL_WIDTH) / 2 * 4.0 ** -np.arange(16), 0.0]
        lower = np.nextafter(points[0], np.inf) + offsets
        boundaries = np.sort(np.r_[boundaries, lower, points[-1] - offsets])
    indices = np.searchsorted(points, boundaries)
    panels = zip(np.split(points, indices), np.split(counts, indices), strict=True)
    rules = [
        _compress_panel(panel_points, panel_counts, refine_ends)
        for panel_points, panel_counts in panels
        if len(panel_points)
    ]
    nodes, weights = zip(*rules, strict=True)
    return np.concatenate(nodes), np.concatenate(weights)


def _compress_panel(
    points: FloatArray, counts: FloatArray, is_graded: bool
) -> tuple[FloatArray, FloatArray]:
    if len(points) <= 2:
        return points, counts
    center = (points[0] + points[-1]) / 2
    length_scale = min(1.0, (points[-1] - points[0]) / 2) if is_graded else 1.0
    nodes, weights = compute_gauss_rule(
        points - center, counts, _MAX_NODES_PER_PANEL, length_scale, _TOLERANCE
    )
    return (points, counts) if len(nodes) == len(points) else (center + nodes, weights)


def sparsify_counts(points: FloatArray, counts: FloatArray) -> FloatArray:
    """Return new `counts`, mostly 0, that preserve sums of smooth functions over planar `points`.

    The points lie along curves, so few polynomials are linearly independent on them. Nonnegative
    least squares keeps only as many points as there are independent polynomials.
    """
    sparse_counts = counts.copy()
    cells = np.unique(np.floor(points / _CELL_SIDE), axis=0, return_inverse=True)[1]
    for members in np.split(np.argsort(cells), np.cumsum(np.bincount(cells))[:-1]):
        if len(members) > 3:
            x, y = ((points[members] - points[members].mean(axis=0)) / (2 * _CELL_SIDE)).T
            monomials = polynomial.polyvander2d(x, y, [_POLYNOMIAL_DEGREE, _POLYNOMIAL_DEGREE])
            basis, singular_values, _ = np.linalg.svd(monomials, full_matrices=False)
            basis = basis[:, singular_values > 1e-12 * singular_values[0]].T
            moments = basis @ counts[members]
            sparse_counts[members] = nnls(basis, moments, maxiter=100 * len(members))[0]
    return sparse_counts
