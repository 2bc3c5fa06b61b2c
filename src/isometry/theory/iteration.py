"""Iteration of one step over many repeats, in a time that is logarithmic in their number.

Where the moments y change smoothly with the repeat index k, one stride covers many repeats. The
increment y(k + 1) - y(k) is a polynomial in k, fitted by collocation at the nodes of the Gauss rule
for a sum over the stride. The same nodes, with their weights as counts, represent the Jacobian
factors of all the repeats in the stride.
"""

from functools import lru_cache
from itertools import starmap
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from isometry.array_types import FloatArray
from isometry.theory.activation_moments import ActivationMoments, Step

MIN_STRIDE_LENGTH = 256  # a shorter stride would cost more than its single steps
_NODE_COUNT = 10
_FINITE_DIFFERENCE_STEP = 1e-6
_MAX_NEWTON_ITERATIONS = 12


class _Stride(NamedTuple):
    """The moments at the collocation `nodes`, their `weights`, and the moments at the `end`."""

    nodes: list[ActivationMoments]
    weights: list[float]
    end: ActivationMoments


def iterate_step(
    step: Step, moments: ActivationMoments, times: int, count: float, is_pinned: bool
) -> ActivationMoments:
    """Return `moments` after `times` applications of `step`, each recorded `count` times.

    `is_pinned` means that `moments` starts at a fixed point, which may be unstable.
    """
    completed = 0
    max_length = MIN_STRIDE_LENGTH
    drift = 0.0  # the change of ln mean square per repeat
    while completed < times:
        # Strides are short near both ends, which determine the rarest derivatives.
        drift_limit = _get_max_change(moments.log_mean_square) / (drift + 1e-300)
        length = min(completed, (times - completed) // 2, max_length, drift_limit)
        if length >= MIN_STRIDE_LENGTH:
            length = 1 << (int(length).bit_length() - 1)
            stride = _solve_stride(step, moments, length)
            if stride is not None:
                for node, weight in zip(stride.nodes, stride.weights, strict=True):
                    step(node, count * weight)
                drift = abs(stride.end.log_mean_square - moments.log_mean_square) / length
                moments = stride.end
                completed += length
                max_length = 2 * length
                continue
            max_length = length // 4
            if max_length >= MIN_STRIDE_LENGTH:
                continue
        stop = min(times, completed + MIN_STRIDE_LENGTH + completed // 8)
        for remaining in range(times - completed - 1, times - stop - 1, -1):
            previous, moments = moments, step(moments, count)
            if remaining and has_converged(previous, moments, is_pinned):
                step(previous, count * remaining)
                return moments
        completed = stop
        max_length = max(max_length, MIN_STRIDE_LENGTH)
        drift = abs(moments.log_mean_square - previous.log_mean_square)
    return moments


def has_converged(previous: ActivationMoments, current: ActivationMoments, is_pinned: bool) -> bool:
    """Return whether the step from `previous` to `current` is at a fixed point.

    The tolerance is looser if `is_pinned`, so that rounding cannot leave an unstable fixed point.
    """
    log_mean_square = current.log_mean_square
    change = abs(log_mean_square - previous.log_mean_square) / (1 + abs(log_mean_square))
    if is_pinned:
        return change <= 1e-11
    return change <= 4e-16 and abs(current.normalized_mean - previous.normalized_mean) <= 4e-16


def _get_max_change(log_mean_square: float) -> float:
    """Return the largest change of `log_mean_square` that one stride may make."""
    return max(2.0, (abs(log_mean_square) - 90) / 2)  # past 90, every activation is a power law


@lru_cache
def _build_summation_rule(length: int) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the Gauss weights for a sum over range(`length`), and two maps of the increments.

    The first map gives y - y(0) at the nodes. The second gives the last coefficient of the
    increments' series, which estimates the truncation error.
    """
    k = np.arange(1, _NODE_COUNT)
    jacobi_matrix = np.diag(k * np.sqrt((1 - (k / length) ** 2) / (4 * k * k - 1)), -1)
    nodes, eigenvectors = np.linalg.eigh(jacobi_matrix)
    # An increment of a Legendre polynomial would cancel, so its derivative is integrated instead.
    derivatives = legendre.legder(np.eye(_NODE_COUNT + 1)[:, 1:])
    points, weights = legendre.leggauss(_NODE_COUNT)
    increments = legendre.legval(nodes[:, None] + points / length, derivatives) @ weights / length
    values = legendre.legvander(np.r_[-1.0, nodes - 1 / length], _NODE_COUNT)[:, 1:]
    to_partial_sums = (values[1:] - values[0]) @ np.linalg.inv(increments.T)
    return length * eigenvectors[0] ** 2, to_partial_sums, eigenvectors[0] * eigenvectors[-1]


def _solve_stride(step: Step, moments: ActivationMoments, length: int) -> _Stride | None:
    """Return the stride of `length` applications of `step` from `moments`.

    Return None if the trajectory is not smooth enough for the summation rule.
    """
    weights, to_partial_sums, to_last_coefficient = _build_summation_rule(length)

    def compute_increments(states: FloatArray) -> FloatArray:
        outputs = [step(ActivationMoments(*state), 0.0)[:2] for state in states.tolist()]
        return np.array(outputs) - states

    start = np.array(moments[:2])
    deltas = _FINITE_DIFFERENCE_STEP * np.array([1 + abs(start[0]), -1.0 if start[1] > 0 else 1.0])
    initial, *perturbed = compute_increments(start + np.vstack([[0.0, 0.0], np.diag(deltas)]))
    jacobian = np.kron(to_partial_sums, (perturbed - initial).T / deltas)
    newton_matrix = np.linalg.inv(np.eye(2 * _NODE_COUNT) - jacobian)
    increments = np.zeros((_NODE_COUNT, 2))
    residual = increments + initial
    # The system is stiff, because one layer may reset the mean, so it needs Newton's method.
    for _ in range(_MAX_NEWTON_ITERATIONS):
        increments += (newton_matrix @ residual.ravel()).reshape(increments.shape)
        states = start + to_partial_sums @ increments
        if not (np.abs(states - start) < [2 * _get_max_change(start[0]), 1.0]).all():
            return None
        states[:, 1] = states[:, 1].clip(-1, 1)
        residual = compute_increments(states) - increments
        rounding_error = 1e-15 * (1 + np.abs(states[:, 0]).max())
        scale = np.abs(increments).max(axis=0)
        if (np.abs(residual) <= rounding_error + 1e-13 * scale).all():
            if (np.abs(to_last_coefficient @ increments) > rounding_error + 1e-9 * scale).any():
                return None
            log_mean_square, mean = (start + weights @ increments).tolist()
            end = ActivationMoments(log_mean_square, min(max(mean, -1.0), 1.0))
            return _Stride(list(starmap(ActivationMoments, states.tolist())), weights.tolist(), end)
    return None
