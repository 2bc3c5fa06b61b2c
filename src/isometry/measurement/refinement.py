"""Rayleigh-Ritz refinement in float64 of the smallest singular values of a float32 Jacobian J.

An error of norm e in J changes a singular value s by up to e. If the rows of U are the computed
left singular vectors of the smallest values, then those of the exact product U J have a relative
error of only (e / s)^2. A few products in float64 thus replace a whole second Jacobian.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from array_api_compat import array_namespace

from isometry.array_types import Array, FloatArray
from isometry.measurement.problem import JacobianProblem
from isometry.measurement.rounding import FLOAT32_LIMITS

_MIN_MATRIX_SIZE = 512  # a smaller Jacobian costs little more in float64 than its refinement
_MAX_REFINED_FRACTION = 1 / 8
_GAP_FACTOR = 2  # the second-order bound needs a gap above the values that rely on it
_ROW_COUNT_MULTIPLE = 8  # so that similar Jacobians share their compiled programs
_BYTES_PER_MATRIX_ENTRY = 64  # with the eigenvectors and their workspace


def refine_smallest_values(
    problem: JacobianProblem, matrix: Array, values: FloatArray
) -> FloatArray | None:
    """Return `values` within the relative error that float32 accepts, or None if that fails.

    `values` are the ascending singular values of `matrix`, the float32 Jacobian of `problem`.
    """
    rounding_error = FLOAT32_LIMITS.rounding_error * values[-1]
    max_error = FLOAT32_LIMITS.max_relative_error
    refined_count = int(np.searchsorted(values, _GAP_FACTOR * rounding_error / max_error))
    refined_count = _ROW_COUNT_MULTIPLE * math.ceil(refined_count / _ROW_COUNT_MULTIPLE)
    is_applicable = (
        problem.can_raise_precision
        and _MIN_MATRIX_SIZE <= len(matrix) <= matrix.shape[1]
        and refined_count <= _MAX_REFINED_FRACTION * len(values)
        and rounding_error < math.sqrt(max_error) * values[0]
        and _BYTES_PER_MATRIX_ENTRY * math.prod(matrix.shape) <= problem.available_bytes
    )
    if not is_applicable:
        return None

    backend = problem.backend
    reference = replace(problem, precision="float64")
    compute_vectors = partial(_compute_smallest_vectors, refined_count)
    with backend.use_precision("float64"):
        if backend.computes_on_host("float64"):  # NumPy's LAPACK is faster than either framework's
            vectors, expected = (
                reference.replay.to_array(array, problem.subgraph.end)
                for array in compute_vectors(backend.to_numpy(matrix))
            )
        else:
            vectors, expected = backend.run_program(compute_vectors, matrix)
        vjp = reference.create_chunked_operator(reference.jacobian.vjp, reference.chunk_size)
        grams = backend.run_program(_compute_gram_matrices, vjp(vectors), expected)
        product_gram, error_gram = backend.to_host(grams)
    # The difference tests the assumed error of `matrix`. A ReLU that rounding flips exceeds it.
    has_valid_products = reference.is_float64 and np.isfinite(error_gram).all()
    if not has_valid_products or np.linalg.eigvalsh(error_gram)[-1] > rounding_error**2:
        return None
    return np.sort(np.r_[np.sqrt(np.linalg.eigvalsh(product_gram)), values[refined_count:]])


def _compute_smallest_vectors(count: int, matrix: Array) -> tuple[Array, Array]:
    """Return U, the `count` smallest left singular vectors of `matrix` as rows, and U `matrix`."""
    xp = array_namespace(matrix)
    matrix = xp.astype(matrix, xp.float64)
    vectors = xp.linalg.eigh(matrix @ matrix.T)[1][:, :count].T
    return vectors, vectors @ matrix


def _compute_gram_matrices(products: Array, expected: Array) -> tuple[Array, Array]:
    """Return the Gram matrices of the rows of `products`, and of `products` - `expected`."""
    errors = products - expected
    return products @ products.T, errors @ errors.T
