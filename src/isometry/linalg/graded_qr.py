"""QR factorization and singular values of a graded matrix, A diag(exp(log_scales)).

The column scales stay in logarithmic form, so they may span more than the range of a float.
Scaling a column changes only the pivot order, so the scales are never applied to A.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from array_api_compat import is_writeable_array
from scipy import linalg

from isometry.array_types import Array, FloatArray
from isometry.errors import NotResolved
from isometry.linalg.backend import HOST_BACKEND, ArrayBackend, invert_upper_triangular

MAX_LOG_RANGE = 300.0  # ln of the range of scales that one LAPACK call can represent
# Columns whose log scales differ by this much do not affect each other's singular values.
_DECOUPLING_LOG_GAP = 30.0
# An approximate q with this error misstates a condition number by about the same fraction.
_MAX_ORTHOGONALITY_ERROR = 0.05
_MAX_CHOLESKY_COLUMNS = 32  # with more columns, the recursion is faster than one Cholesky QR
_MAX_ELEMENT_GROWTH = 5e3  # a larger entry in `unit_triangle` means that pivoting is required
_PROBE_COUNT = 4


@dataclass(frozen=True)
class GradedQR:
    """The factorization A[:, order] diag(exp(input_log_scales[order])) = q D unit_triangle.

    Attributes:
        backend: The backend of `q`, `r` and `unit_triangle`.
        q: The orthonormal factor.
        r: The triangular factor of the unscaled columns.
        order: The column permutation.
        log_scales: The logarithm of the diagonal of D.
        unit_triangle: An upper triangular matrix with 1 or -1 on its diagonal.
    """

    backend: ArrayBackend
    q: Array
    r: Array
    order: FloatArray
    log_scales: FloatArray
    unit_triangle: Array

    @cached_property
    def condition(self) -> float:
        """The root mean square of the inverse singular values of `r`, estimated from probes."""
        size = len(self.r)
        if not self.r.diagonal().all():
            return math.inf
        solution = self.backend.solve_rows(self.r[:, :size], _get_probes(size))
        return math.sqrt(np.mean(solution**2)) if np.abs(solution).max() < 1e100 else math.inf


def compute_stable_qr(
    matrix: Array,
    log_scales: FloatArray,
    approximate: bool = False,
    backend: ArrayBackend = HOST_BACKEND,
) -> GradedQR:
    """Return `compute_graded_qr` of `matrix` and `log_scales` on `backend`.

    It pivots only if element growth is too large. `approximate` applies only without pivoting.
    """
    factors = compute_graded_qr(
        matrix, log_scales, pivot=False, approximate=approximate, backend=backend
    )
    if abs(factors.unit_triangle).max() < _MAX_ELEMENT_GROWTH:
        return factors
    return compute_graded_qr(matrix, log_scales, pivot=True, backend=backend)


def compute_graded_qr(
    matrix: Array,
    log_scales: FloatArray,
    pivot: bool,
    approximate: bool = False,
    backend: ArrayBackend = HOST_BACKEND,
) -> GradedQR:
    """Return the QR factorization of `matrix` diag(exp(`log_scales`)), computed on `backend`.

    Without `pivot`, the columns are only sorted by norm. That is several times faster, and
    sufficient for columns in general position. With `approximate`, q is computed faster still,
    but is only nearly orthonormal.
    """
    xp = backend.xp
    with np.errstate(divide="ignore"):
        log_norms = np.log(backend.to_numpy(xp.einsum("ij,ij->j", matrix, matrix))) / 2
    order = np.argsort(-(log_scales + log_norms), kind="stable")
    if pivot:
        order = order[_compute_pivots(backend.to_numpy(matrix)[:, order], log_scales[order])]
    q, r = _factorize_columns(xp, matrix, order, approximate)
    diagonal = abs(r.diagonal())
    log_scales = log_scales[order]
    with np.errstate(all="ignore"):
        triangle = backend.from_numpy(log_scales) - backend.from_numpy(log_scales[: len(r), None])
        buffer = {"out": triangle} if is_writeable_array(triangle) else {}
        triangle = xp.exp(xp.clip(triangle, -100.0, MAX_LOG_RANGE, **buffer), **buffer)
        triangle *= r
        triangle *= 1 / diagonal[:, None]
        log_scales = log_scales[: len(r)] + np.log(backend.to_numpy(diagonal))
    return GradedQR(backend, q, r, order, log_scales, triangle)


@lru_cache(maxsize=8)
def _get_probes(size: int) -> FloatArray:
    return np.random.default_rng(0).standard_normal((_PROBE_COUNT, size))


def _factorize_columns(
    xp: Any, matrix: Array, order: FloatArray, approximate: bool
) -> tuple[Array, Array]:
    """Return q and r of `matrix[:, order]`, computed in the array namespace `xp`.

    `approximate` allows a faster NumPy method whose q is only nearly orthonormal.
    """
    if approximate and xp is np and len(matrix) >= len(order) > _MAX_CHOLESKY_COLUMNS:
        vectors = matrix.T[order]
        r = np.zeros((len(order), len(order)))
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            _orthogonalize_rows(vectors, r)
            probe = _get_probes(len(order))[0]
            if np.abs(vectors @ (probe @ vectors) - probe).max() < _MAX_ORTHOGONALITY_ERROR:
                return vectors.T, r
    # SciPy's QR would run on a second thread pool, which contends with that of NumPy's products.
    return xp.linalg.qr(matrix[:, order])


def _orthogonalize_rows(vectors: FloatArray, r: FloatArray) -> None:
    """Orthonormalize the rows of `vectors` in place by block Gram-Schmidt, and fill in `r`.

    The Cholesky QR at the base of the recursion squares the condition number. That degrades the
    orthogonality of q, but not the accuracy of the product q r.
    """
    if len(vectors) <= _MAX_CHOLESKY_COLUMNS:
        r[:] = np.linalg.cholesky(vectors @ vectors.T).T
        vectors[:] = invert_upper_triangular(r).T @ vectors
        return
    half = len(vectors) // 2
    _orthogonalize_rows(vectors[:half], r[:half, :half])
    r[:half, half:] = overlap = vectors[:half] @ vectors[half:].T
    vectors[half:] -= overlap.T @ vectors[:half]
    _orthogonalize_rows(vectors[half:], r[half:, half:])


def _compute_pivots(matrix: FloatArray, log_scales: FloatArray) -> FloatArray:
    """Return the pivot order of `matrix`, within each run of `log_scales` that fits in a float."""
    order = np.arange(len(log_scales))
    start = 0
    remainder = matrix
    while start < min(matrix.shape):
        envelope = np.minimum.accumulate(log_scales[start:])
        end = start + int(np.searchsorted(-envelope, MAX_LOG_RANGE - envelope[0]))
        scales = np.exp(log_scales[start:end] - log_scales[start:end].max())
        block = remainder[start:, start:end] * scales
        order[start:end] = start + linalg.qr(block, mode="r", pivoting=True, check_finite=False)[1]
        if start == 0 and end < len(log_scales):
            remainder = linalg.qr(matrix, mode="r", check_finite=False)[0]
        start = end
    return order


def compute_graded_log_singular_values(factors: GradedQR) -> FloatArray:
    """Return ln s of the matrix that `factors` factorizes, in descending order.

    Each SVD covers a window of similar scales, with a margin on both sides that is discarded.
    """
    log_scales = factors.log_scales
    envelope = -np.minimum.accumulate(log_scales)
    log_values = []
    start = 0
    while start < len(log_scales):
        bounds = envelope[start] + _DECOUPLING_LOG_GAP * np.array([-1.0, 2.0, 3.0])
        low, end, high = np.searchsorted(envelope, bounds, side="right")
        low = min(low, start)
        window = slice(low, high)
        scales = np.exp(log_scales[window] - log_scales[low])
        block = factors.unit_triangle[window, window].T * factors.backend.from_numpy(scales)
        window_log_values = compute_triangle_log_singular_values(block, factors.backend)
        log_values.append(window_log_values[start - low : end - low] + log_scales[low])
        start = end
    return np.concatenate(log_values)


@np.errstate(divide="ignore", invalid="ignore")
def compute_triangle_log_singular_values(
    triangle: Array, backend: ArrayBackend = HOST_BACKEND
) -> FloatArray:
    """Return ln s of the graded `triangle` on `backend`, to high relative accuracy, descending."""
    # A standard SVD nearly always preserves the small values. The determinant verifies that.
    log_values = np.log(backend.compute_singular_values(triangle))
    log_diagonal = np.sort(np.log(np.abs(backend.to_numpy(triangle.diagonal()))))[::-1]
    if abs(np.sum(log_values - log_diagonal)) < 1e-14 * (len(log_values) + 10):
        return np.asarray(log_values)
    # One-sided Jacobi is up to ten times slower, but accurate for any scaling of the columns.
    values, _, _, work, _, status = linalg.lapack.dgejsv(
        backend.to_numpy(triangle), joba=0, jobu=3, jobv=3, jobr=0, jobp=0
    )
    if status != 0:
        raise NotResolved(f"the Jacobi SVD did not converge: dgejsv returned info={status}")
    return np.asarray(np.log(np.sort(values)[::-1] * work[0] / work[1]))
