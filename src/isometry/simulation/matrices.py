"""Haar matrices and the spectra of matrix products, for users' own experiments."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_array_api_obj

from isometry.array_types import Array, FloatArray
from isometry.errors import InvalidInput
from isometry.linalg.backend import HOST_BACKEND
from isometry.linalg.haar import HaarRotation, NormalSampler, sample_haar_matrix
from isometry.linalg.product import AccurateProduct
from isometry.spectrum.sample import SampleSpectrum, create_sample_spectrum
from isometry.validation import Seed, create_generator, validate_integer, validate_memory

_HAAR_BYTES_PER_ENTRY = 32.0  # the reflectors, the result and temporaries, in float64


def haar(
    rows: int,
    columns: int | None = None,
    *,
    seed: Seed = None,
    special: bool = True,
    like: Array | None = None,
) -> Array:
    """Return a uniformly distributed (Haar) orthogonal matrix of `rows` x `columns`.

    Args:
        rows: The number of rows.
        columns: The number of columns, by default `rows`. A rectangular matrix has orthonormal
            rows or columns, whichever are fewer.
        seed: An int, a NumPy generator or a seed sequence, or None for a random seed.
        special: Whether a square matrix is sampled from SO(n), with determinant 1, or from O(n).
        like: A float32 or float64 array whose library, dtype and device the result takes.

    Returns:
        The matrix, by default as a NumPy array.

    Raises:
        InvalidInput: If a size is not positive or exceeds the memory, or `like` has another dtype.

    Example:
        >>> float(np.linalg.det(haar(5, seed=0)).round(9))
        1.0
    """
    rows = validate_integer("rows", rows)
    columns = rows if columns is None else validate_integer("columns", columns)
    validate_memory(_HAAR_BYTES_PER_ENTRY * rows * columns, f"a {rows:,} x {columns:,} Haar matrix")
    return sample_haar_matrix(_create_normal_sampler(seed, like, "like"), rows, columns, special)


def haar_rotate(matrix: Array, *, seed: Seed = None, special: bool = True) -> Array:
    """Return haar(len(`matrix`), seed=`seed`).T @ `matrix`, without forming the rotation.

    Args:
        matrix: A 2-D float32 or float64 array of NumPy, PyTorch or JAX. It is not modified.
        seed: An int, a NumPy generator or a seed sequence, or None for a random seed.
        special: Whether the rotation is sampled from SO(n) instead of O(n).

    Returns:
        The rotated matrix, with the library, dtype and device of `matrix`.

    Raises:
        InvalidInput: If `matrix` is not a non-empty float matrix.

    Example:
        >>> np.allclose(haar_rotate(np.eye(4), seed=0), haar(4, seed=0).T)
        True
    """
    sample_normal = _create_normal_sampler(seed, matrix, "matrix")
    if matrix.ndim != 2 or not len(matrix):
        raise InvalidInput(f"matrix must be 2-D and non-empty, got shape {tuple(matrix.shape)}")
    return HaarRotation(sample_normal, len(matrix), len(matrix), special).apply_transpose(matrix)


def _create_normal_sampler(seed: Seed, like: Array | None, name: str) -> NormalSampler:
    """Return a standard normal sampler, seeded by `seed`, with the dtype and device of `like`.

    `name` is the caller's parameter name for `like`, used in the error message.
    """
    rng = create_generator(seed)
    if like is None:
        return lambda *shape: rng.standard_normal(shape)
    xp = array_namespace(like) if is_array_api_obj(like) else None
    if xp is None or like.dtype not in (xp.float32, xp.float64):
        actual = getattr(like, "dtype", type(like).__name__)
        raise InvalidInput(f"{name} must be a float32 or float64 array, got {actual}")
    return lambda *shape: xp.asarray(
        rng.standard_normal(shape), dtype=like.dtype, device=device(like)
    )


def product_spectrum(matrices: Iterable[Any]) -> SampleSpectrum:
    """Return the singular values of the product of `matrices`, each to high relative accuracy.

    Args:
        matrices: The factors A1, A2, A3, ... of the product ... A3 @ A2 @ A1, as real NumPy,
            PyTorch or JAX matrices. Their rows and columns may have any scales.

    Returns:
        A spectrum with one trial. Its `error` estimates the error in each ln s.

    Raises:
        InvalidInput: If there is no factor, a factor is not a finite real matrix, or the shapes
            do not match.

    Example:
        >>> product_spectrum([np.diag([1.0, 1e-200])] * 5).log_singular_values.values.round(3)
        array([-2302.585,     0.   ])
    """
    product = None
    rows = min_width = 0
    for number, factor in enumerate(matrices, start=1):
        matrix = _validate_factor(factor, number)
        if product is None:
            rows = min_width = matrix.shape[1]
            product = AccurateProduct(rows, HOST_BACKEND)
        if matrix.shape[1] != rows:
            raise InvalidInput(
                f"factor {number} has {matrix.shape[1]} columns, but factor {number - 1} has "
                f"{rows} rows. List the factors in the order in which they are applied."
            )
        product.multiply_graded(matrix)
        rows = len(matrix)
        min_width = min(min_width, rows)
    if product is None:
        raise InvalidInput("matrices must contain at least one matrix, got none")
    return create_sample_spectrum([product.compute_log_singular_values()], min_width, product.error)


def _validate_factor(factor: Any, number: int) -> FloatArray:
    """Return a float64 copy of `factor`. The copy protects against an iterator's buffer reuse.

    `number` identifies the factor in error messages.
    """
    if hasattr(factor, "detach"):
        factor = factor.detach().cpu()
        factor = factor.double() if factor.is_floating_point() else factor
    array = np.asarray(factor)
    if array.dtype.kind == "V" and np.can_cast(array.dtype, float):  # JAX's bfloat16
        array = array.astype(float)
    if array.dtype.kind not in "biuf" or array.ndim != 2 or not array.size:
        raise InvalidInput(
            f"factor {number} must be a real matrix, got {array.dtype} of shape {array.shape}"
        )
    if not np.isfinite(array).all():
        raise InvalidInput(f"factor {number} has NaN or infinite entries")
    return array.astype(float)
