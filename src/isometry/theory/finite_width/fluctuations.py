"""The fluctuations, between sampled networks, of the number of eigenvalues of J^T J above z.

To first order that count is a sum over all units of arg(1 - t / w) / pi, where t is a unit's
squared derivative and w is its layer's subordination point. A layer's units also determine the next
layer's signal. Each part is therefore a noisy affine map of three deviations: of the signal's ln
mean square, of its mean, and of the count. The constant term holds the biases of order 1 / width.

At z = infinity the third coordinate is instead ln s^2 of the signal's direction, minus the signal's
ln mean square.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from isometry.array_types import FloatArray
from isometry.theory.finite_width.coarse_network import AT_INFINITY, Subordination
from isometry.theory.finite_width.parts import (
    DiagonalPart,
    NormPart,
    Part,
    RepeatedPart,
    ResidualPart,
    WeightPart,
    compute_power,
)

LOG_SQUARE, MEAN, COUNT, CONSTANT = range(4)  # the homogeneous coordinates
_MIN_VARIANCE = 0.1  # a floor on the variance of a regressor: the signal, or its square


class NoisyMap(NamedTuple):
    """An affine `response` plus noise of this `covariance`, as one 4 x 4 matrix for each z."""

    response: FloatArray
    covariance: FloatArray


def compute_fluctuations(
    parts: Sequence[Part], solution: Subordination, total_m: FloatArray
) -> NoisyMap:
    """Return the composed map of `parts`, at the points z of `solution`.

    `total_m` is width times m, which is the same at every layer.
    """
    maps = (_compute_part_map(part, solution, total_m) for part in parts)
    return reduce(_compose_maps, maps, _build_identity_map(len(total_m)))


def _compute_part_map(part: Part, solution: Subordination, total_m: FloatArray) -> NoisyMap:
    match part:
        case RepeatedPart():
            body = compute_fluctuations(part.parts, solution, total_m)
            return compute_power(_compose_maps, body, part.times)
        case WeightPart():
            return _compute_weight_map(part, solution, total_m)
        case DiagonalPart():
            return _compute_diagonal_map(part, solution, total_m)
        case ResidualPart():
            return _compute_residual_map(part, solution, total_m)
        case NormPart():
            return _compute_norm_map(part, total_m)


def _build_identity_map(point_count: int) -> NoisyMap:
    return NoisyMap(np.tile(np.eye(4), (point_count, 1, 1)), np.zeros((point_count, 4, 4)))


def _compose_maps(first: NoisyMap, second: NoisyMap) -> NoisyMap:
    propagated = second.response @ first.covariance @ second.response.mT
    return NoisyMap(second.response @ first.response, propagated + second.covariance)


def _to_count(log_det: FloatArray) -> FloatArray:
    return log_det.imag / math.pi


def _compute_weight_map(part: WeightPart, solution: Subordination, total_m: FloatArray) -> NoisyMap:
    response, covariance = _build_identity_map(len(total_m))
    log_variance = part.scaled_log_variance / part.fan_out
    response[:, LOG_SQUARE] = part.signal_fraction, 0, 0, -log_variance / 2
    response[:, MEAN] = 0
    covariance[:, LOG_SQUARE, LOG_SQUARE] = log_variance
    covariance[:, MEAN, MEAN] = 1 / part.fan_out
    # The count for real matrices is 1/2 below that for complex ones, as Newman's exponents show.
    if part.is_haar:
        rank = min(part.fan_in, part.fan_out)
        log_h = np.log1p(total_m / rank) - np.log1p(total_m / part.fan_in)
    else:
        log_h = np.log1p(total_m / part.fan_out)
    response[:, COUNT, CONSTANT] = _to_count(log_h) / 2
    if solution is AT_INFINITY:  # the signal's fraction of the mean square fluctuates too
        bias_fraction = 1 - part.signal_fraction
        response[:, COUNT, LOG_SQUARE] = 2 * bias_fraction
        covariance[:, COUNT, COUNT] = (
            4 * bias_fraction / max(part.signal_fraction, 1e-3) / part.fan_out
        )
    return NoisyMap(response, covariance)


def _compute_norm_map(part: NormPart, total_m: FloatArray) -> NoisyMap:
    response, covariance = _build_identity_map(len(total_m))
    mean = part.input_mean if part.subtracts_mean else 0.0
    # Each of these two rows is a deviation, as a linear function of the input's coordinates.
    log_variance = np.array([1, -2 * mean, 0, 0]) / max(1 - mean**2, _MIN_VARIANCE)
    log_gain = (part.radial_gain - 1) * log_variance
    response[:, LOG_SQUARE] = log_variance + log_gain
    if part.subtracts_mean:
        response[:, MEAN] = 0
    else:
        response[:, MEAN] += part.input_mean * log_gain / 2
    response[:, COUNT] -= np.outer(_to_count(total_m), log_gain)
    return NoisyMap(response, covariance)


def _compute_diagonal_map(
    part: DiagonalPart, solution: Subordination, total_m: FloatArray
) -> NoisyMap:
    """Return the map of `part`, by regression on the mean and the variance of its inputs x.

    The preceding part determines those two, so only the regression's residual is new noise.
    `solution` provides t / w at each z, and `total_m` is width times m.
    """
    masses, x, outputs = part.masses, part.inputs, part.outputs
    m = total_m / part.width
    ratios = solution.compute_t_over_w(part, m)
    if solution is AT_INFINITY:
        tangent = outputs * part.derivatives * x
        counts = 2 * (tangent / (masses @ tangent or 1.0) - outputs**2)[None]
    elif part.is_random:
        counts = part.width * _to_count(np.log(1 - ratios + 0j))
    else:
        counts = np.zeros(ratios.shape)
    terms = np.stack(np.broadcast_arrays(outputs**2, outputs, counts), axis=1)
    terms = terms - (terms @ masses)[..., None]
    square_variance = max(masses @ x**4 - 1, _MIN_VARIANCE)
    by_mean = terms @ (masses * x)
    by_variance = terms @ (masses * x**2) / square_variance
    residual = terms - by_mean[..., None] * x - by_variance[..., None] * (x**2 - 1)

    response, covariance = _build_identity_map(len(total_m))
    covariance[:, :CONSTANT, :CONSTANT] = (residual * masses) @ residual.mT / part.width
    variance = max(1 - part.input_mean**2, _MIN_VARIANCE)
    response[:, :CONSTANT, LOG_SQUARE] = by_variance / variance
    response[:, :CONSTANT, MEAN] = (
        by_mean / math.sqrt(variance) - 2 * part.input_mean * by_variance / variance
    )
    # The mean square is unbiased, so its logarithm is biased downward by half of its variance.
    input_log_variance = part.scaled_log_variance / part.width
    response[:, :CONSTANT, CONSTANT] = by_variance * input_log_variance / 2
    response[:, LOG_SQUARE, CONSTANT] -= (
        covariance[:, LOG_SQUARE, LOG_SQUARE] + by_variance[:, LOG_SQUARE] ** 2 * input_log_variance
    ) / 2
    # Inputs with a fixed mean square lie on a sphere, whose tails are lighter than normal tails.
    sphere_weight = 1 - part.scaled_log_variance / 2
    response[:, :CONSTANT, CONSTANT] -= (
        sphere_weight * (residual @ (masses * x**4)) / (4 * part.width)
    )
    if solution is not AT_INFINITY:
        bias = _compute_log_det_bias(part, ratios / (1 - ratios), m, square_variance)
        response[:, COUNT, CONSTANT] += _to_count(bias)
    return NoisyMap(response, covariance)


def _compute_log_det_bias(
    part: DiagonalPart, unit_m: FloatArray, m: FloatArray, square_variance: float
) -> FloatArray:
    """Return the bias of ln det from real rotations of the diagonal `part`, and from sampling it.

    `unit_m` holds t / (w - t), and `m` is its mean. `square_variance` is the variance of the
    squared inputs. The number of zero derivatives is also random, but the finite-width bulk already
    accounts for that.
    """
    variance = (unit_m - m[:, None]) ** 2 @ part.masses
    curvature = m * (1 + m) + variance
    bias = np.log(curvature / (m * (1 + m)))
    if part.is_random:
        by_variance = unit_m @ (part.masses * (part.inputs**2 - 1))
        sampling_variance = variance - m**2 * (1 / part.nonzero_fraction - 1)
        sampling_variance -= (1 - part.scaled_log_variance / 2) * by_variance**2 / square_variance
        bias += sampling_variance / curvature
    return bias / 2


def _compute_residual_map(
    part: ResidualPart, solution: Subordination, total_m: FloatArray
) -> NoisyMap:
    m = total_m / part.width
    branch_m = solution.get_branch_m(part, m)
    from_stream, from_branch = np.zeros((2, 4, 4))
    if part in solution.branch_m:
        branch = compute_fluctuations(part.branch, solution, branch_m * part.width)
        from_branch[COUNT, COUNT] = 1
    else:
        branch = compute_fluctuations(part.branch, AT_INFINITY, AT_INFINITY.m)
        from_stream[COUNT, COUNT] = 1
    stream_rms, branch_rms = part.relative_rms
    stream_mean, branch_mean = part.means
    cross = 2 * stream_rms * branch_rms
    from_stream[:COUNT, :COUNT] = (stream_rms**2, cross * branch_mean), (0, stream_rms)
    from_branch[:COUNT, :COUNT] = (branch_rms**2, cross * stream_mean), (0, branch_rms)
    from_stream[CONSTANT, CONSTANT] = 1

    zeros = np.zeros((len(m), 4, 4))
    response = from_stream + from_branch @ branch.response + zeros
    covariance = from_branch @ branch.covariance @ from_branch.T + zeros
    overlap_variance = cross**2 * (1 - stream_mean**2) * (1 - branch_mean**2) / part.width
    covariance[:, LOG_SQUARE, LOG_SQUARE] += overlap_variance
    branch_log_variance = branch.covariance[:, LOG_SQUARE, LOG_SQUARE]
    response[:, LOG_SQUARE, CONSTANT] += branch_rms**2 * branch_log_variance / 2
    response[:, LOG_SQUARE, CONSTANT] -= covariance[:, LOG_SQUARE, LOG_SQUARE] / 2
    # The correction for real matrices applies to the whole block, in place of its branch's own.
    log_h = np.log((1 + m) / (1 + m - branch_m) + 0j) - np.log1p(-branch_m / np.where(m, m, 1))
    response[:, COUNT, CONSTANT] += _to_count(log_h) / 2
    return NoisyMap(response, covariance)
