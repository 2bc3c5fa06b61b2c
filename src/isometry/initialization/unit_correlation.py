"""Tests of whether the units of one weight matrix are correlated as training leaves them.

Gradient descent correlates the rows of a matrix W. The test statistic is the sum over 4-cycles,

    C(W) = sum over i != j and k != l of W[i, k] W[j, k] W[j, l] W[i, l].

If the entries are independent and symmetric, with any variances and any pattern of zeros, then C(W)
has mean 0 and variance 4 C(W * W), where * multiplies entries. For orthogonal rows or columns it is
negative. Other matrices that were never trained have correlated rows too, so these are ruled out in
turn: repeated or mirrored units, smooth tables, low-rank matrices and uninitialized memory.

Each weight has the shape (outputs, inputs, taps). The functions use only the array API and never
branch on a value, so they run on the device. An excluded unit is therefore zeroed, not removed.
"""

import math
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device

from isometry.array_types import Array
from isometry.initialization.config import InitConfig

# Correlations fall as 1 / width, so the sample grows with the matrix, within these row counts.
_MIN_SAMPLE_ROWS = 64
_MAX_SAMPLE_ROWS = 256
_SAMPLE_ASPECT_RATIO = 4
_MAX_SPECTRUM_ROWS = 1024  # bounds the cost of the eigendecomposition
_MAX_ENTRY_OVER_RMS = 3.0  # larger entries are clipped, so that no single entry decides
_ROUNDING_ERROR = 1e-6  # a bound on the relative error of a sum in single precision
_MIN_NORMAL_FLOAT32 = float(np.finfo("float32").tiny)


class _Sample(NamedTuple):
    """A wide `matrix` with entries in [-1, 1], whose zero or repeated units are trailing zeros.

    Attributes:
        matrix: The entries.
        is_used: For each axis, the indicator of its other units, broadcastable to `matrix`.
        is_valid: Whether enough units remain, and the magnitudes rule out uninitialized memory.
    """

    matrix: Array
    is_used: tuple[Array, Array]
    is_valid: Array


def has_significant_cycles(weight: Array, config: InitConfig) -> Array:
    """Return whether the z-score of C(`weight`) exceeds half of `config.min_trained_z_score`.

    This cheap estimate assumes that all entries have the same variance. Most matrices fail it.
    """
    xp = array_namespace(weight)
    matrix = _to_wide_matrix(_extract_submatrix(weight, _choose_row_count(weight), config))
    cycle_count = math.perm(matrix.shape[0], 2) * math.perm(matrix.shape[1], 2)
    threshold = config.min_trained_z_score * math.sqrt(cycle_count)
    return _sum_cycles(matrix / xp.sqrt(xp.mean(matrix * matrix))) > threshold


def has_correlated_units(weight: Array, config: InitConfig) -> Array:
    """Return whether a sample of `weight` has the correlated rows that training produces.

    The z-score must be at least `config.min_trained_z_score`, and smooth tables are excluded.
    """
    xp = array_namespace(weight)
    sample, is_used, is_valid = _extract_sample(weight, _choose_row_count(weight), config)
    counts = [xp.sum(indicator) for indicator in is_used]
    has_both_signs = (xp.min(sample) < 0) & (xp.max(sample) > 0)  # as training gives
    is_correlated = has_significant_cycles(weight, config) & is_valid & has_both_signs
    # A nonzero mean is an initializer's choice, but centering spreads outliers over their rows. So
    # the correlation must be significant before centering, and after each of its two steps.
    for axis in (None, 1, 0):
        if axis is not None:
            means = xp.sum(sample, axis=axis, keepdims=True) / counts[axis]
            sample = sample - means * is_used[axis]
        rms = xp.sqrt(xp.sum(sample * sample) / (counts[0] * counts[1]))
        clipped = xp.clip(sample / rms, -_MAX_ENTRY_OVER_RMS, _MAX_ENTRY_OVER_RMS)
        squared_norm = xp.sum(clipped * clipped)
        cycle_sum = _sum_cycles(clipped)
        if axis is not None:  # centering n independent vectors correlates them by -1 / (n - 1)
            cycle_sum = cycle_sum - squared_norm**2 / (counts[axis] * (counts[axis] - 1))
        null_variance = 4 * _sum_cycles(clipped * clipped)
        is_significant = cycle_sum**2 >= config.min_trained_z_score**2 * null_variance
        is_correlated = is_correlated & (rms > _ROUNDING_ERROR) & (cycle_sum > 0) & is_significant
    has_smooth_rows, has_smooth_columns = (
        xp.abs(xp.sum(rows[1:] * rows[:-1])) >= config.max_adjacent_correlation * squared_norm
        for rows in (clipped, clipped.mT)
    )
    # The color channels and taps of an image filter have a meaningful order, unlike the filters.
    if weight.shape[2] > 1 and weight.shape[1] < config.min_trained_dimension:
        return is_correlated & ~(has_smooth_rows & has_smooth_columns)
    return is_correlated & ~(has_smooth_rows | has_smooth_columns)


def has_full_spectrum(weight: Array, config: InitConfig) -> Array:
    """Return whether `weight` has no low-rank structure.

    The quantiles of a sample's squared singular values, relative to their mean, must exceed
    `config.spectrum_quantile_bounds`.
    """
    xp = array_namespace(weight)
    sample, is_used, is_full = _extract_sample(weight, _MAX_SPECTRUM_ROWS, config)
    count = xp.minimum(*map(xp.sum, is_used))  # the other eigenvalues are zero by construction
    eigenvalues = xp.linalg.eigvalsh(sample @ sample.mT)
    mean = xp.sum(eigenvalues) / count
    indices = xp.arange(len(eigenvalues), dtype=eigenvalues.dtype, device=device(weight))
    for probability, lower_bound in config.spectrum_quantile_bounds:
        index = len(eigenvalues) - count + probability * (count - 1)
        quantile = xp.sum(eigenvalues * xp.clip(1 - xp.abs(indices - index), min=0.0))
        is_full = is_full & (quantile > lower_bound * mean)
    return is_full


def has_unequal_units(weight: Array, config: InitConfig) -> Array:
    """Return whether the row norms of `weight` vary more than those of a whitened stem.

    Such a stem is a random rotation of a fixed matrix. If G is its Gram matrix, its squared row
    norms have a relative variance of at most about 2 tr(G^2) / tr(G)^2. The measured variance must
    exceed that bound by the factor `config.min_stem_variance_ratio`.
    """
    xp = array_namespace(weight)
    rows, is_used = _zero_repeated_rows(to_float32_matrix(weight))
    count = xp.sum(is_used)
    gram = rows @ rows.mT
    squared_norms = xp.linalg.diagonal(gram)
    variance = xp.sum(is_used * (squared_norms - xp.sum(squared_norms) / count) ** 2) / count
    null_variance = 2 * xp.sum(gram * gram) / count**2
    has_enough_units = count >= config.min_aligned_unit_count
    return has_enough_units & (variance > config.min_stem_variance_ratio * null_variance)


def to_float32_matrix(weight: Array) -> Array:
    """Return the real part of `weight` in float32, with its later axes flattened into columns."""
    xp = array_namespace(weight)
    return xp.astype(xp.reshape(xp.real(weight), (len(weight), -1)), xp.float32, copy=False)


def _choose_row_count(weight: Array) -> int:
    smaller_dimension = min(len(weight), math.prod(weight.shape[1:]))
    return min(max(smaller_dimension // 4, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)


def _extract_submatrix(weight: Array, row_count: int, config: InitConfig) -> Array:
    """Return a leading submatrix of `weight`, whose shorter side is at most about `row_count`.

    It includes at least `config.min_trained_dimension` input channels, if `weight` has that many.
    """
    column_count = _SAMPLE_ASPECT_RATIO * row_count
    if len(weight) > math.prod(weight.shape[1:]):
        row_count, column_count = column_count, row_count
    tap_count = weight.shape[2]
    submatrix = weight[:row_count, : max(config.min_trained_dimension, column_count // tap_count)]
    return to_float32_matrix(submatrix.mT)  # separates adjacent taps, which are always correlated


def _extract_sample(weight: Array, row_count: int, config: InitConfig) -> _Sample:
    """Return a sample of `weight` whose shorter side is at most about `row_count`."""
    xp = array_namespace(weight)
    submatrix = _extract_submatrix(weight, row_count, config)
    magnitudes = xp.abs(submatrix)
    largest = xp.max(magnitudes)
    is_valid = (largest > 0) & (largest < config.max_trained_entry)  # also rejects NaN
    is_valid = is_valid & ~xp.any((magnitudes > 0) & (magnitudes < _MIN_NORMAL_FLOAT32))
    matrix, is_used_column = _zero_repeated_rows(xp.where(is_valid, submatrix / largest, 0.0))
    matrix, is_used_row = _zero_repeated_rows(matrix.mT)
    if matrix.shape[0] > matrix.shape[1]:
        matrix = matrix.mT
        is_used_row, is_used_column = is_used_column, is_used_row
    unit_count = xp.minimum(xp.sum(is_used_row), xp.sum(is_used_column))
    is_valid = is_valid & (unit_count >= config.min_trained_dimension)
    return _Sample(matrix, (is_used_row[:, None], is_used_column[None, :]), is_valid)


def _to_wide_matrix(matrix: Array) -> Array:
    return matrix if len(matrix) <= matrix.shape[1] else matrix.mT


def _zero_repeated_rows(matrix: Array) -> tuple[Array, Array]:
    """Return the distinct nonzero rows of `matrix` followed by zeros, and their indicator.

    Rows that are equal up to sign are not distinct.
    """
    xp = array_namespace(matrix)
    indices = xp.arange(1, matrix.shape[1] + 1, dtype=matrix.dtype, device=device(matrix))
    hashes = xp.abs(matrix @ xp.sin(indices**2))  # these coefficients are linearly independent
    tolerances = _ROUNDING_ERROR * xp.linalg.vector_norm(matrix, axis=1)
    is_equal = xp.abs(hashes[:, None] - hashes) <= tolerances[:, None]
    is_distinct = (tolerances > 0) & ~xp.any(xp.tril(is_equal, k=-1), axis=1)
    is_used = xp.astype(is_distinct, matrix.dtype)
    order = xp.argsort(-is_used, stable=True)
    return xp.take(matrix * is_used[:, None], order, axis=0), xp.take(is_used, order)


def _sum_cycles(matrix: Array) -> Array:
    """Return C(`matrix`), as the module's docstring defines it."""
    xp = array_namespace(matrix)
    off_diagonal = xp.triu(matrix @ matrix.mT, k=1)
    squares = matrix * matrix
    degenerate_sum = xp.sum(xp.sum(squares, axis=0) ** 2) - xp.sum(squares * squares)
    return 2 * xp.sum(off_diagonal * off_diagonal) - degenerate_sum
