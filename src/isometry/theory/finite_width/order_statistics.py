"""The median and the standard deviation of each singular value of a network at a finite width.

The k-th largest value lies where the expected count of larger values is k - 1/2. That count is the
bulk's, plus terms of order 1: from real rather than complex rotations, from sampling the
derivatives, and from the signal's direction. The variance of the count comes from the units' inputs
and from level repulsion. With Y = 2 n Im(m)^2 / |dm / d ln z|, the repulsion term is
ln(1 + Y) / pi^2. It is Dyson's logarithm where the width n is far above the depth, and the variance
of Lyapunov exponents where it is far below (Akemann, Burda and Kieburg).

In this module an index is such a count of larger values, and may be fractional.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special
lazy from scipy.interpolate import PchipInterpolator

from isometry.array_types import FloatArray
from isometry.free.convolutions import LogSingularValues
from isometry.free.factors import Product
from isometry.laws.discrete_laws import Empirical
from isometry.spectrum.sample import summarize_log_values
from isometry.spectrum.spectrum import FiniteSpectrum, FiniteWidthPredictor
from isometry.theory.finite_width.coarse_network import AT_INFINITY, CoarseNetwork
from isometry.theory.finite_width.coupling import compute_log_det_ratio
from isometry.theory.finite_width.fluctuations import (
    CONSTANT,
    COUNT,
    LOG_SQUARE,
    compute_fluctuations,
)
from isometry.theory.finite_width.outliers import Outliers, count_layer_norms, find_outliers

# The corrections and the quantiles are computed at this many indices, and then interpolated.
_CORRECTION_COUNT = 28
_QUANTILE_COUNT = 80
_MIN_EDGE_INDEX = 0.2  # the median of an extreme value is never nearer to the edge of the bulk
# Unless an outlier is the signal's direction, its distance from the bulk depends on overlaps. Their
# relative error is at most this multiple of 1 / sqrt(width).
_MAX_OVERLAP_ERROR = 4.0
# Inside the bulk, a linear layer holds the signal at an unstable fixed point. This perturbation,
# just above rounding error, selects the side that a sampled network takes.
_PERTURBATION = 1e-11
_INTERPOLATION_TOLERANCE = 1e-3  # in ln s
_ATOM_TOLERANCE = 2e-11  # in ln s; values that are closer belong to one atom
# A spacing is averaged over this many standard deviations on each side, which may contain a gap.
# These are the outer nodes of the three-node Gauss rule.
_AVERAGING_RADIUS = 3**0.5
_INDEX_STEP = 0.01  # of a finite difference
_IMAG_OFFSET = 0.3  # of ln z, relative to the spacing of neighboring values
_IMAG_OFFSET_RANGE = (1e-7, 0.02)
_MAX_SECOND_ORDER_BIAS = 1.0  # above this, the delta method does not apply


class OrderStatistics(NamedTuple):
    """The statistics of each finite ln s, in descending order of the values.

    Attributes:
        median: The median.
        shared_std: The part of the standard deviation that moves neighboring values together.
        independent_std: The remaining part of the standard deviation.
    """

    median: FloatArray
    shared_std: FloatArray
    independent_std: FloatArray


class _Corrections(NamedTuple):
    """The corrections to the bulk at a few `indices`.

    Attributes:
        indices: The bulk's counts of larger values.
        shift: The shift that is common to every ln s.
        extra_counts: The number of larger values beyond those of the shifted bulk.
        shared_std: The standard deviation of the count, from the units' inputs.
        independent_std: The standard deviation of the count, from level repulsion.
        spacings: The distance between neighboring values of ln s.
    """

    indices: FloatArray
    shift: float
    extra_counts: FloatArray
    shared_std: FloatArray
    independent_std: FloatArray
    spacings: FloatArray


def predict_order_statistics(bulk: Product, network: CoarseNetwork, rank: int) -> OrderStatistics:
    """Return the statistics of the `rank` nonzero singular values of `network`.

    `bulk` is the accurate law of J^T J. The coarse `network` supplies only the corrections.
    """
    outliers = find_outliers(network)
    statistics = _predict_bulk_statistics(bulk, network, rank)
    if len(outliers.low) + len(outliers.high):
        _insert_outliers(statistics, network, outliers)
    _insert_layer_norm_values(statistics, network, len(outliers.low))
    order = np.argsort(-statistics.median, kind="stable")
    return OrderStatistics(*(column[order] for column in statistics))


def _predict_bulk_statistics(bulk: Product, network: CoarseNetwork, rank: int) -> OrderStatistics:
    law = LogSingularValues(bulk)
    with np.errstate(all="ignore"):
        corrections = _compute_corrections(network, law, rank)
    targets = np.arange(rank) + 0.5
    corrected_counts = np.maximum.accumulate(corrections.indices + corrections.extra_counts)
    extra_counts = np.interp(targets, corrected_counts, corrections.extra_counts)
    # In a Lyapunov spectrum, the j-th lowest value is at the index 2 exp(digamma((j + 1) / 2)) from
    # the lower edge, and not at j.
    lower_counts = rank - 0.5 - targets
    lyapunov_counts = 2 * np.exp(special.digamma((lower_counts + 1) / 2))
    lyapunov_weight = (-2 * extra_counts).clip(0, 1)
    indices = targets - extra_counts - lyapunov_weight * (lyapunov_counts - lower_counts)
    indices = indices.clip(_MIN_EDGE_INDEX, rank - _MIN_EDGE_INDEX)
    values, spacings = _compute_quantiles(
        law, indices * (bulk.rank / rank), _INDEX_STEP * bulk.rank / rank
    )

    def interpolate_std(std: FloatArray) -> FloatArray:
        return np.interp(indices, corrections.indices, std**2) ** 0.5

    coarse_std = interpolate_std(corrections.shared_std * corrections.spacings)
    shared_std = _to_value_std(
        interpolate_std(corrections.shared_std), coarse_std, values, spacings
    )
    independent_std = interpolate_std(corrections.independent_std) * spacings
    lyapunov_ratio = special.polygamma(1, (lower_counts + 1) / 2) * lyapunov_counts / 2
    independent_std *= np.sqrt(1 + lyapunov_weight * (lyapunov_ratio - 1))
    return OrderStatistics(values + corrections.shift, shared_std, independent_std)


def _to_value_std(
    count_std: FloatArray, coarse_std: FloatArray, values: FloatArray, spacings: FloatArray
) -> FloatArray:
    """Convert `count_std` to the standard deviation of `values`.

    `spacings` is the change of `values` per unit of index. `coarse_std` is the same conversion
    under the density of the coarse network.
    """
    indices = np.arange(len(values))
    radius = _AVERAGING_RADIUS * count_std
    upper = np.interp(indices - radius, indices, values)
    lower = np.interp(indices + radius, indices, values)
    is_interior = (radius > 1) & (radius <= np.minimum(indices, indices[::-1]))
    std = np.where(is_interior, (upper - lower) / (2 * _AVERAGING_RADIUS), count_std * spacings)
    # In a spike of the density, `count_std` is too steep to interpolate, but `coarse_std` is not.
    is_spike = (spacings == 0) | (count_std > math.sqrt(len(values)))
    return np.where(is_spike, np.maximum(coarse_std, np.where(is_interior, std, 0.0)), std)


def _subsample_indices(count: int, max_count: int) -> FloatArray:
    """Return about `max_count` of `count` indices: consecutive at both ends, sparse in between."""
    if count <= max_count:
        return np.arange(count)
    half = np.rint(np.sinh(np.linspace(0, np.arcsinh(count / 4), max_count // 2)) * 2).astype(int)
    return np.unique(np.r_[0, 1, 2, half, count - 1 - half, count - 2, count - 3])


def _compute_quantiles(
    law: LogSingularValues, upper_masses: FloatArray, mass_step: float
) -> tuple[FloatArray, FloatArray]:
    """Return the quantiles of `law` that have `upper_masses` above them, and the spacings there.

    The spacings are finite differences over the mass `mass_step`. A subsample is solved first. An
    interval is then bisected for as long as its spacings do not account for its length, as happens
    across a gap.
    """
    count = len(upper_masses)
    values, spacings = np.full((2, count), np.nan)
    pending = _subsample_indices(count, _QUANTILE_COUNT)
    while len(pending):
        upper, lower = law.ppf(1 - upper_masses[pending] + np.array([[mass_step], [0.0]]))
        values[pending] = lower
        differences = np.where(upper - lower > _ATOM_TOLERANCE, upper - lower, 0.0)
        spacings[pending] = differences / _INDEX_STEP
        solved = np.flatnonzero(~np.isnan(values))
        index_gaps = np.diff(solved)
        expected_lengths = index_gaps * (spacings[solved][1:] + spacings[solved][:-1]) / 2
        errors = np.abs(-np.diff(values[solved]) - expected_lengths)
        midpoints = solved[:-1] + index_gaps // 2
        pending = midpoints[(errors > _INTERPOLATION_TOLERANCE) & (index_gaps > 1)]
    if len(solved) == count:
        return values, spacings
    return PchipInterpolator(solved, np.c_[values, spacings][solved])(np.arange(count)).T


def _compute_corrections(
    network: CoarseNetwork, bulk: LogSingularValues, rank: int
) -> _Corrections:
    width, law = network.width, network.law
    max_index = law.rank * width - min(_MIN_EDGE_INDEX, law.rank * width / 2)
    interior = _subsample_indices(rank, _CORRECTION_COUNT) + 0.5
    indices = np.r_[_MIN_EDGE_INDEX, interior, rank - _MIN_EDGE_INDEX].clip(0, max_index)
    step = min(_INDEX_STEP, max_index / 2)
    stencil = indices + np.array([[-step], [step]])
    upper, lower = law.ppf(1 - stencil / width)
    # The coarse law may have spikes where the bulk is smooth. The bulk's spacings smooth them out.
    bulk_upper, bulk_lower = bulk.ppf(1 - stencil * (bulk.rank / law.rank / width))
    spacings = np.fmax(upper - lower, bulk_upper - bulk_lower) / step
    log_z = upper + lower + 1j * (_IMAG_OFFSET * spacings).clip(*_IMAG_OFFSET_RANGE)
    solution = replace(network.solve_subordination(log_z), perturbation=_PERTURBATION)
    m = solution.m
    fluctuations = compute_fluctuations(network.parts, solution, width * m)
    density = -2 * width * m.imag / math.pi  # the number of values per unit of ln s

    coupling_counts = compute_log_det_ratio(network.parts, solution).imag / math.pi
    count_bias = np.nan_to_num(fluctuations.response[:, COUNT, CONSTANT] + coupling_counts)
    shift = _estimate_common_shift(count_bias, density, np.diff(np.r_[indices, rank]))
    phase = np.angle(-m * (1 + m) / solution.dm_dlog_z)
    extra_counts = count_bias - shift * density + phase / (2 * math.pi)
    # A larger term is not a small correction, so the expansion has failed at that index.
    extra_counts = np.where(np.abs(extra_counts) < 2 + math.sqrt(rank), extra_counts, 0.0)

    repulsion = np.log1p(2 * width * m.imag**2 / np.abs(solution.dm_dlog_z)) / math.pi**2
    variances = np.nan_to_num([fluctuations.covariance[:, COUNT, COUNT], repulsion])
    shared_std, independent_std = np.sqrt(variances.clip(0))
    return _Corrections(indices, shift, extra_counts, shared_std, independent_std, 1 / density)


def _estimate_common_shift(
    count_bias: FloatArray, density: FloatArray, index_gaps: FloatArray
) -> float:
    """Return the weighted median of the shifts of ln s that would explain `count_bias`.

    The bias of -1/2 from real matrices is excluded. Each weight is the clipped `density` times
    `index_gaps`, the number of indices that a point represents, so that neither a spike nor an
    empty tail determines the result.
    """
    weights = np.nan_to_num(np.minimum(density, np.nanmedian(density)) * index_gaps).clip(1e-300)
    shifts = np.nan_to_num((count_bias + 1 / 2) / density)
    return float(np.quantile(shifts, 0.5, weights=weights, method="inverted_cdf"))


def _insert_outliers(
    statistics: OrderStatistics, network: CoarseNetwork, outliers: Outliers
) -> None:
    """Overwrite the extreme entries of `statistics` with those `outliers` that are more extreme.

    The fluctuations of the signal in `network` determine their bias and standard deviation.
    """
    median, shared_std, independent_std = statistics
    with np.errstate(all="ignore"):
        fluctuations = compute_fluctuations(network.parts, AT_INFINITY, AT_INFINITY.m)
    to_log_square = np.eye(4)[[LOG_SQUARE, COUNT]].sum(0)  # ln s^2 of the signal's direction
    bias = np.nan_to_num(to_log_square @ fluctuations.response[0, :, CONSTANT] / 2)
    variance = np.nan_to_num(to_log_square @ fluctuations.covariance[0] @ to_log_square)
    signal_std = math.sqrt(max(0.0, variance)) / 2
    for side, values in ((1, outliers.high[::-1]), (-1, outliers.low)):
        for offset, value in enumerate(values[: len(median) // 2] + bias):
            index = offset if side > 0 else -1 - offset
            gap = side * (value - median[index])
            if gap > 0:
                bulk_std = math.hypot(shared_std[index], independent_std[index])
                max_std = _MAX_OVERLAP_ERROR * gap / math.sqrt(network.width)
                median[index] = value
                shared_std[index] = 0.0
                independent_std[index] = math.hypot(
                    min(signal_std, max_std), bulk_std * math.exp(-gap / 2)
                )


def _insert_layer_norm_values(
    statistics: OrderStatistics, network: CoarseNetwork, low_outlier_count: int
) -> None:
    """Lower the smallest entries of `statistics` to account for the LayerNorms of `network`.

    Each LayerNorm projects out one direction. The rank falls by only one, but the other directions
    get very small singular values, distributed as in a product of projections. The
    `low_outlier_count` smallest entries are outliers, and are skipped.
    """
    median, _, independent_std = statistics
    count = min(count_layer_norms(network.parts), len(median) // 2) - 1
    if count < 1 or len(median) <= low_outlier_count + count:
        return
    width = network.width
    projections = Product()
    projections.add_projection(1.0, 1 - 1 / width, count + 1)
    law = LogSingularValues(projections)
    indices = -1 - low_outlier_count - np.arange(count)
    values = law.ppf((1.5 + np.arange(count)) / width) - law.ppf(1 - 0.5 / width)
    values += np.median(median)
    is_lower = values < median[indices]
    median[indices[is_lower]] = values[is_lower]
    # These are the standard deviations of the smallest singular values of a Gaussian matrix.
    gaussian_std = np.sqrt(special.polygamma(1, (1 + np.arange(count)) / 2) / 4)
    independent_std[indices[is_lower]] = np.hypot(independent_std[indices], gaussian_std)[is_lower]


def build_finite_spectrum(
    statistics: OrderStatistics,
    width: int,
    value_count: int,
    predictor: FiniteWidthPredictor,
    cdf_error: float,
) -> FiniteSpectrum:
    """Return the spectrum of `value_count` values, of which those not in `statistics` are 0.

    `width`, `predictor` and `cdf_error` are stored in the spectrum unchanged.
    """
    zero_count = value_count - len(statistics.median)
    median, shared_std, independent_std = (
        np.r_[np.full(zero_count, fill_value), column[::-1]]
        for column, fill_value in zip(statistics, (-math.inf, 0.0, 0.0), strict=True)
    )
    log_mean, spread = summarize_log_values(median)
    summary_std = np.zeros(2)
    if log_mean > -math.inf:
        bias, summary_std = _estimate_summary_errors(median, shared_std, independent_std, spread)
        log_mean += bias[0]
        spread = min(max(0.0, (1 + spread) * math.exp(bias[1]) - 1), value_count - 1.0)
    with np.errstate(over="ignore"):
        singular_values, eigenvalues = np.exp(median), np.exp(2 * median)
    return FiniteSpectrum(
        log_singular_values=Empirical(median),
        singular_values=Empirical(singular_values),
        eigenvalues=Empirical(eigenvalues),
        log_mean=log_mean,
        spread=spread,
        finite_width_predictor=predictor,
        cdf_error=cdf_error,
        width=width,
        typical=median,
        scatter=np.hypot(shared_std, independent_std),
        shared_scatter=shared_std,
        log_mean_scatter=float(summary_std[0]),
        spread_scatter=(1 + spread) * float(summary_std[1]),
    )


def _estimate_summary_errors(
    median: FloatArray, shared_std: FloatArray, independent_std: FloatArray, spread: float
) -> tuple[FloatArray, FloatArray]:
    """Return the delta-method biases and standard deviations of log_mean and ln(1 + `spread`).

    Each ln s varies around its `median` by `shared_std` and `independent_std`.
    """
    exponents = np.array([[2], [4]])
    weights = special.softmax(exponents * median, axis=1)  # of each value in E s^2 and in E s^4
    to_summary = np.array([[1, 0], [-2, 1]])
    bias = (weights * (1 - weights) * (exponents * independent_std) ** 2).sum(axis=1) / 2
    gradients = to_summary @ (exponents * weights)
    # Repulsion also correlates distant values, as in the first two moments of Dyson's ensemble.
    long_range_std = np.array([math.sqrt(2 * spread), 2 * spread / math.sqrt(1 + spread / 2)])
    long_range_std /= len(median)
    variances = (gradients @ shared_std) ** 2 + gradients**2 @ independent_std**2
    variances += long_range_std**2
    return to_summary @ np.minimum(bias, _MAX_SECOND_ORDER_BIAS), np.sqrt(variances)
