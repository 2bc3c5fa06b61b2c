"""Gaussian quadrature: composite Gauss-Legendre rules, and Gauss rules of a discrete measure."""

from functools import cache

import numpy as np
from numpy.polynomial import legendre

from isometry.array_types import FloatArray

# Accurate to rounding on a panel whose nearest singularity is one panel width away.
NODE_COUNT = 16

_get_legendre_rule = cache(legendre.leggauss)


def compute_panel_rule(
    breakpoints: FloatArray, order: int = NODE_COUNT
) -> tuple[FloatArray, FloatArray]:
    """Return the nodes and weights of a composite Gauss-Legendre rule.

    Args:
        breakpoints: The ends of the panels, ascending along the last axis. Each row gets a rule.
        order: The number of nodes in each panel.

    Example:
        >>> nodes, weights = compute_panel_rule(np.array([0.0, 1.0, 3.0]), 2)
        >>> round(float(weights @ nodes**2), 12)
        9.0
    """
    nodes, weights = _get_legendre_rule(order)
    low = breakpoints[..., :-1, None]
    half_width = (breakpoints[..., 1:, None] - low) / 2
    shape = (*breakpoints.shape[:-1], -1)
    return (low + half_width * (1 + nodes)).reshape(shape), (half_width * weights).reshape(shape)


def compute_gauss_rule(
    points: FloatArray, masses: FloatArray, max_nodes: int, length_scale: float, tolerance: float
) -> tuple[FloatArray, FloatArray]:
    """Return the nodes and weights of the Gauss rule of a discrete measure.

    A Lanczos iteration builds the Jacobi matrix, whose eigenvalues are the nodes (Golub and
    Welsch, 1969).

    Args:
        points: The support of the measure.
        masses: The nonnegative mass at each point.
        max_nodes: The largest number of nodes to return.
        length_scale: The distance over which the integrands vary.
        tolerance: The iteration stops once the estimated error on such an integrand is below this.
    """
    total_mass = masses.sum()
    error = total_mass
    basis = np.empty((max_nodes + 1, len(points)))
    diagonal, off_diagonal = np.empty(max_nodes), np.empty(max_nodes)
    basis[0] = np.sqrt(masses / total_mass)
    for node_count in range(1, max_nodes + 1):
        residual = points * basis[node_count - 1]
        projections = basis[:node_count] @ residual
        residual -= projections @ basis[:node_count]
        residual_norm = np.sqrt(residual @ residual)
        diagonal[node_count - 1] = projections[-1]
        off_diagonal[node_count - 1] = residual_norm
        error *= (residual_norm / length_scale) ** 2
        if error <= tolerance or node_count == len(points):
            break
        basis[node_count] = residual / residual_norm
    jacobi_matrix = np.diag(diagonal[:node_count]) + np.diag(off_diagonal[: node_count - 1], -1)
    nodes, eigenvectors = np.linalg.eigh(jacobi_matrix)
    return nodes, total_mass * eigenvectors[0] ** 2
