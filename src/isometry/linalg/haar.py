"""Haar-distributed orthogonal matrices from directly sampled Householder reflectors.

A Haar matrix is H_1 ... H_n D, where H_k maps the k-th axis to a uniform direction in the span of
the last n - k + 1 axes, up to the sign in the diagonal matrix D (Stewart, 1980). A block of
reflectors is I - V T V^T, where T is the inverse of striu(V^T V) + diag(V^T V) / 2, so all the
work is in matrix products. The code uses only the array API, and leading axes are batch axes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from array_api_compat import (
    array_namespace,
    device,
    is_jax_array,
    is_torch_array,
    is_writeable_array,
)
lazy from jax.scipy.linalg import solve_triangular  # JAX is optional

from isometry.array_types import Array
from isometry.linalg.backend import invert_upper_triangular

NormalSampler = Callable[[int, int], Array]  # samples standard normals with these last two axes

# Eight blocks cost about a third more arithmetic than infinitely many. Each takes some 25 kernels.
_MAX_DEVICE_BLOCK_COUNT = 8
_MIN_DEVICE_BLOCK_SIZE = 256


@dataclass(frozen=True)
class _ReflectorBlock:
    """A product of Householder reflectors in the compact WY form I - V T V^T."""

    vectors: Array  # V^T
    triangle: Array  # T


class HaarRotation:
    """The first `columns` columns Q of a Haar matrix, stored as blocks of reflectors.

    The matrix is uniform on SO(`rows`) if `special`, and otherwise on O(`rows`). `block_size` is
    the number of reflectors in each block. Its default suits a CPU.
    """

    def __init__(
        self,
        sample_normal: NormalSampler,
        rows: int,
        columns: int,
        special: bool = True,
        block_size: int | None = None,
    ) -> None:
        self.rows = rows
        self.columns = columns
        block_size = min(columns, block_size or _choose_block_size(rows))
        samples = [
            sample_normal(min(block_size, columns - start), rows - start)
            for start in range(0, columns, block_size)
        ]
        self._xp = xp = array_namespace(samples[0], use_compat=False)
        create_masks = _get_numpy_masks if xp is np else _create_masks
        eye, upper, half_diagonal_upper = create_masks(
            xp, block_size, rows, samples[0].dtype, device(samples[0])
        )
        self._blocks = []
        signed_norms = []
        for vectors in samples:  # row k, from its k-th entry on, defines the k-th reflector
            count, length = vectors.shape[-2:]
            vectors *= upper[:count, :length]
            leading_entries = xp.linalg.diagonal(vectors)
            norms = xp.sqrt(xp.linalg.vecdot(vectors, vectors) + 1e-30)
            signed_norms.append(xp.copysign(norms, leading_entries))
            vectors += eye[:count, :length] * signed_norms[-1][..., None]
            gram = vectors @ vectors.mT * half_diagonal_upper[:count, :count]
            self._blocks.append(_ReflectorBlock(vectors, _invert_triangle(xp, gram)))
        self._signs = -xp.sign(xp.concat(signed_norms, axis=-1))
        if special and rows == columns:  # each reflector has determinant -1
            leading_signs = self._signs[..., :-1]
            last_sign = -xp.prod(-leading_signs, axis=-1, keepdims=True)
            self._signs = xp.concat([leading_signs, last_sign], axis=-1)

    def to_matrix(self) -> Array:
        """Return Q as a dense matrix.

        The blocks are applied last to first, which skips the zeros of the identity.
        """
        xp = self._xp
        options = {"dtype": self._signs.dtype, "device": device(self._signs)}
        submatrix = xp.zeros((*self._signs.shape[:-1], self.rows - self.columns, 0), **options)
        end = self.columns
        for block in reversed(self._blocks):
            count = block.vectors.shape[-2]
            signs = self._signs[..., None, end - count : end]
            end -= count
            head, tail = block.vectors[..., :count], block.vectors[..., count:]
            coefficients = block.triangle @ xp.concat([head * signs, tail @ submatrix], axis=-1)
            extended = block.vectors.mT @ -coefficients
            extended = _add_diagonal_block(extended, slice(count), xp.eye(count, **options) * signs)
            submatrix = _add_diagonal_block(extended, slice(count, None), submatrix)
        return submatrix

    def apply_transpose(self, matrix: Array) -> Array:
        """Return Q^T @ `matrix` without forming Q. The transpose is Haar-distributed too."""
        finished_rows = []
        for index, block in enumerate(self._blocks):
            update = block.vectors.mT @ (block.triangle.mT @ (block.vectors @ matrix))
            if index:
                matrix -= update
            else:  # out of place, so that the caller's array is not modified
                matrix = matrix - update
            count = block.vectors.shape[-2]
            finished_rows.append(matrix[..., :count, :])
            matrix = matrix[..., count:, :]
        result = self._xp.concat(finished_rows, axis=-2)
        result *= self._signs[..., None]
        return result


def sample_haar_matrix(
    sample_normal: NormalSampler,
    rows: int,
    columns: int,
    special: bool = True,
    block_size: int | None = None,
) -> Array:
    """Return a Haar matrix with orthonormal columns, or orthonormal rows if `rows` < `columns`.

    `sample_normal` supplies the Gaussian variates. With `special`, a square matrix has determinant
    1. `block_size` is that of `HaarRotation`.
    """
    tall_shape = max(rows, columns), min(rows, columns)
    tall = HaarRotation(sample_normal, *tall_shape, special, block_size).to_matrix()
    return tall if rows >= columns else tall.mT


def choose_device_block_size(like: Array, reflector_count: int) -> int | None:
    """Return the `block_size` for `reflector_count` reflectors on the device of the array `like`.

    Smaller blocks need less arithmetic, which limits PyTorch on a CPU. Elsewhere, the cost of each
    block's kernel launches or compilation dominates, so there are few blocks.
    """
    if is_torch_array(like) and like.is_cpu:
        return None
    block_count = math.ceil(reflector_count / (_MAX_DEVICE_BLOCK_COUNT * _MIN_DEVICE_BLOCK_SIZE))
    return _MIN_DEVICE_BLOCK_SIZE * block_count


def _choose_block_size(rows: int) -> int:
    """Return the reflectors per block for `rows` rows. Changing it changes the result of a seed."""
    if rows < 200:
        return 32
    if rows < 400:
        return 64
    return 128 if rows < 1500 else 192


def _invert_triangle(xp: Any, upper: Array) -> Array:
    """Return the inverse of the upper triangular matrix `upper`, in the array namespace `xp`.

    The array API's general inverse is several times slower.
    """
    if isinstance(upper, np.ndarray) and upper.ndim == 2:
        return invert_upper_triangular(upper)
    if is_torch_array(upper):
        eye = xp.eye(upper.shape[-1], dtype=upper.dtype, device=upper.device)
        return xp.linalg.solve_triangular(upper, eye, upper=True)
    if is_jax_array(upper):  # its general inverse compiles a pivoting loop
        eye = xp.broadcast_to(xp.eye(upper.shape[-1], dtype=upper.dtype), upper.shape)
        return solve_triangular(upper, eye)
    return xp.linalg.inv(upper)


def _create_masks(
    xp: Any, block_size: int, length: int, dtype: Any, target_device: Any
) -> tuple[Array, Array, Array]:
    """Return masks of the diagonal, the upper triangle, and the latter with a halved diagonal.

    All are `xp` arrays of `dtype` on `target_device`, with `block_size` rows. The first two have
    `length` columns, and the last is square.
    """
    eye = xp.eye(block_size, length, dtype=dtype, device=target_device)
    upper = xp.triu(xp.ones_like(eye))
    return eye, upper, upper[:, :block_size] - eye[:, :block_size] / 2


# Only NumPy's masks are cached: JAX's may be tracers, which must not outlive their trace.
_get_numpy_masks = lru_cache(maxsize=4)(_create_masks)


def _add_diagonal_block(matrix: Array, indices: slice, block: Array) -> Array:
    """Add `block` to `matrix[..., indices, indices]`, in place if the array is mutable."""
    if not is_writeable_array(matrix):
        return matrix.at[..., indices, indices].add(block)
    matrix[..., indices, indices] += block
    return matrix
