"""The singular values that lie outside the bulk at infinite width.

The phase of the determinant ratio from `coupling` counts the outliers beyond a point z, so a grid
search outside each edge of the bulk locates them. An outlier that is too far away for that search
is a singular value of the tangent map of the signal's mean and RMS.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from isometry.array_types import FloatArray
from isometry.theory.finite_width.coarse_network import AT_INFINITY, CoarseNetwork
from isometry.theory.finite_width.coupling import compute_form, compute_log_det_ratio
from isometry.theory.finite_width.parts import NormPart, Part, RepeatedPart, compute_power

_TAIL_MASS = 1e-10  # the mass beyond each edge of the bulk
# The search grids, as distances from an edge in ln s^2. A value nearer than the first point belongs
# to the bulk. Beyond the last point, rounding error hides the coupling.
_DISTANCES_ABOVE = np.geomspace(0.01, 200, 20)
_DISTANCES_BELOW = np.geomspace(0.01, 10, 14)
# The smallest usable |m(z) - m(0)|. Rounding error grows as its inverse square, and with each norm.
_MIN_M_DIFFERENCE = 1e-7
_MIN_M_DIFFERENCE_WITH_NORMS = 1e-4
_IMAG_OFFSET = 1e-3  # of ln z, relative to the distance from the bulk
_REFINEMENT_POINT_COUNT = 12
_REFINEMENT_PASS_COUNT = 2
_TANGENT_TOLERANCE = 3.0  # in ln s; the tangent map ignores its coupling to the bulk


class Outliers(NamedTuple):
    """The values of ln s below and above the bulk, each in ascending order."""

    low: FloatArray
    high: FloatArray


def find_outliers(network: CoarseNetwork) -> Outliers:
    """Return the values of ln s outside the bulk of `network`."""
    law = network.law
    levels = [1 - law.rank + _TAIL_MASS + law.mass_error, 1 - _TAIL_MASS - law.mass_error]
    lower_edge, upper_edge = 2 * law.ppf(levels)
    with np.errstate(all="ignore"):
        low = list(_find_low_outliers(network, lower_edge))
        high = list(_search_outside_edge(network, upper_edge, _DISTANCES_ABOVE))
    return Outliers(np.sort(low), np.sort(high))


def count_layer_norms(parts: Sequence[Part]) -> int:
    """Return the number of LayerNorms in `parts`, outside the residual branches."""
    return sum(times for norm, times in _iterate_norms(parts) if norm.subtracts_mean)


def _iterate_norms(parts: Sequence[Part], times: int = 1) -> Iterator[tuple[NormPart, int]]:
    """Yield each norm in `parts` outside the residual branches, with its application count.

    `times` is the number of applications of `parts` as a whole.
    """
    for part in parts:
        if isinstance(part, RepeatedPart):
            yield from _iterate_norms(part.parts, times * part.times)
        elif isinstance(part, NormPart):
            yield part, times


def _has_norms(network: CoarseNetwork) -> bool:
    return any(_iterate_norms(network.parts))


def _find_low_outliers(network: CoarseNetwork, edge: float) -> Iterator[float]:
    """Yield ln s of the outliers of `network` below its bulk, whose lower `edge` is in ln s^2."""
    law = network.law
    is_edge_in_range = edge > network.product.log_scale - _DISTANCES_ABOVE[-1]
    if not is_edge_in_range or law.pdf(edge / 2 - _DISTANCES_BELOW[0]):
        return  # the bulk extends down to s = 0
    m = network.solve_subordination(edge - _DISTANCES_BELOW + 1j * _IMAG_OFFSET).m
    min_difference = _MIN_M_DIFFERENCE_WITH_NORMS if _has_norms(network) else _MIN_M_DIFFERENCE
    resolved = _DISTANCES_BELOW[np.abs(m + law.rank) > min_difference]
    if len(resolved) > 1:
        yield from _search_outside_edge(network, edge, -resolved)
    elif not network.product.wishart_exponents:
        # The bulk has a long tail, but the tangent map still applies to a square network.
        larger, _ = _compute_tangent_values(network)
        if larger < edge / 2 - _TANGENT_TOLERANCE:
            yield larger
        if count_layer_norms(network.parts):
            yield -math.inf


def _search_outside_edge(
    network: CoarseNetwork, edge: float, distances: FloatArray
) -> Iterator[float]:
    """Yield ln s of the outliers of `network` on one side of `edge`.

    The search is at the signed `distances` from `edge`. Both are in ln s^2.
    """
    side = np.sign(distances[0])

    def count_outliers_beyond(offsets: FloatArray) -> FloatArray:
        log_z = edge + offsets + 1j * _IMAG_OFFSET * np.abs(offsets).clip(0, 1)
        log_ratio = compute_log_det_ratio(network.parts, network.solve_subordination(log_z))
        counts = np.nan_to_num(side * log_ratio.imag / math.pi)
        return np.minimum.accumulate(np.rint(counts).clip(0))

    def locate_outlier(rank: int, near: float, far: float) -> float:
        for _ in range(_REFINEMENT_PASS_COUNT):
            grid = np.linspace(near, far, _REFINEMENT_POINT_COUNT)
            index = int((count_outliers_beyond(grid) > rank).sum())
            index = min(max(index, 1), _REFINEMENT_POINT_COUNT - 1)
            near, far = grid[index - 1], grid[index]
        return (edge + (near + far) / 2) / 2

    counts = count_outliers_beyond(distances)
    for cell in np.flatnonzero(np.diff(counts)):
        for rank in range(int(counts[cell + 1]), int(min(counts[cell], counts[cell + 1] + 2))):
            yield locate_outlier(rank, distances[cell], distances[cell + 1])

    remaining_count = int(counts[-1])
    if side < 0 and remaining_count == 1 and not _has_norms(network):
        yield _locate_by_determinant(network, edge + distances[-1] / 2)
    elif remaining_count:
        search_limit = (edge + distances[-1]) / 2
        tolerance = min(_TANGENT_TOLERANCE, abs(distances[-1]) / 4)  # never reaches the bulk
        values = [
            value
            for value in _compute_tangent_values(network)
            if side * (value - search_limit) > -tolerance
        ]
        if not values and side < 0:  # a direction that a norm removes
            values = [-math.inf]
        yield from values[:remaining_count]


def _locate_by_determinant(network: CoarseNetwork, log_z: float) -> float:
    """Return ln s of a single outlier of `network` whose ln s^2 is far below `log_z`.

    Without norms the coupling leaves det J unchanged. Between the outlier and the bulk, the
    determinant ratio is then z / s^2.
    """
    solution = network.solve_subordination(np.array([log_z + 1j * _IMAG_OFFSET]))
    return float(log_z - compute_log_det_ratio(network.parts, solution)[0].real) / 2


class _ScaledMatrix(NamedTuple):
    """The matrix exp(`log_scale`) * `matrix`, with ln of its absolute determinant."""

    matrix: FloatArray
    log_scale: float
    log_det: float


def _compose_matrices(first: _ScaledMatrix, second: _ScaledMatrix) -> _ScaledMatrix:
    matrix = second.matrix @ first.matrix
    norm = np.linalg.norm(matrix, 2)
    log_scale = first.log_scale + second.log_scale + np.log(norm)
    return _ScaledMatrix(matrix / (norm or 1.0), log_scale, first.log_det + second.log_det)


def _compute_tangent_values(network: CoarseNetwork) -> tuple[float, float]:
    """Return ln of both singular values of the signal's tangent map in `network`, largest first."""
    total = _ScaledMatrix(np.eye(2), 0.0, 0.0)
    for part in network.parts:
        segment = part if isinstance(part, RepeatedPart) else RepeatedPart((part,), 1)
        form = compute_form(segment.parts, AT_INFINITY, AT_INFINITY.m)
        matrix = np.nan_to_num(form.transfer[0].real)
        log_h = float(form.log_h[0].real)
        log_det = np.linalg.slogdet(matrix)[1] if np.linalg.matrix_rank(matrix) == 2 else -math.inf
        body = _ScaledMatrix(matrix, log_h / 2, log_det + log_h)
        total = _compose_matrices(total, compute_power(_compose_matrices, body, segment.times))
    return total.log_scale, np.fmax(total.log_det - total.log_scale, -math.inf)
