"""The Krylov space of a positive semidefinite matrix, and the Gauss quadrature that it defines.

The method is a block form of stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017), with full
reorthogonalization. The basis stays on the device, in the dtype of the products. Only the blocks of
the tridiagonal projection are needed on the host.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace, device, is_writeable_array

from isometry.array_types import Array, FloatArray

RowOperator = Callable[[Array], Array]  # multiplies each row by the matrix

_MAX_RELATIVE_RESIDUAL = 1e-2  # of a Ritz value that counts as converged
_PERTURBATION_ULPS = 4  # so that the perturbation of a residual survives rounding


class LanczosStep(NamedTuple):
    """The coefficients of one step on a matrix A, for the block Q and the next block P.

    Attributes:
        diagonal: Q A Q^T.
        coupling: P A Q^T.
        squared_norm: The trace of Q A^2 Q^T.
    """

    diagonal: Array
    coupling: Array
    squared_norm: Array


@dataclass(frozen=True)
class LanczosQuadrature:
    """A discrete approximation of the eigenvalue distribution.

    Attributes:
        nodes: The Ritz values, in ascending order.
        masses: The quadrature weight of each node.
        is_converged: For each node, whether its residual proves that an eigenvalue is close to it.
        last_increase: The increase of the largest node in the last step.
        traces: The traces of A and A^2 on the Krylov space.
        step_count: The number of Lanczos steps.
    """

    nodes: FloatArray
    masses: FloatArray
    is_converged: FloatArray
    last_increase: float
    traces: FloatArray
    step_count: int


class KrylovSpace:
    """A block Krylov space, which grows without reading a value on the host.

    Args:
        multiply: The product with the matrix, whose mean eigenvalue must be of order 1.
        start_rows: Random rows that span the first block.
        max_step_count: The number of blocks to allocate.
        compile_program: A function that may compile a pure function of arrays. Every step has the
            same shapes, so it is compiled once.

    Attributes:
        steps: The coefficients of each step so far, on the device.
    """

    def __init__(
        self,
        multiply: RowOperator,
        start_rows: Array,
        max_step_count: int,
        compile_program: Callable[[Any], Callable[..., Any]],
    ) -> None:
        self.steps: list[LanczosStep] = []
        self._multiply = multiply
        self._run_step = compile_program(_run_step)
        self._basis, self._rows = compile_program(partial(_create_basis, max_step_count))(
            start_rows
        )

    @property
    def dimension(self) -> int:
        """The number of basis vectors so far."""
        return len(self.steps) * len(self._rows)

    @property
    def basis(self) -> Array:
        """The orthonormal basis as rows. An immutable array also has its unused rows, as zeros."""
        return self._basis[: self.dimension] if is_writeable_array(self._basis) else self._basis

    def extend_to(self, step_count: int) -> None:
        """Run Lanczos steps until there are `step_count`."""
        while len(self.steps) < step_count:
            images = self._multiply(self._rows)
            self._basis, self._rows, step = self._run_step(
                self._basis, self._rows, images, self.dimension
            )
            self.steps.append(step)


def _create_basis(step_count: int, start_rows: Array) -> tuple[Array, Array]:
    """Return an empty basis of `step_count` blocks, and `start_rows` orthonormalized."""
    xp = array_namespace(start_rows)
    block_size, size = start_rows.shape
    shape = step_count * block_size, size
    basis = xp.zeros(shape, dtype=start_rows.dtype, device=device(start_rows))
    return basis, _orthonormalize_rows(start_rows)


def _run_step(
    basis: Array, rows: Array, images: Array, offset: int
) -> tuple[Array, Array, LanczosStep]:
    """Return `basis` with `rows` at `offset`, the block after `rows`, and the step's coefficients.

    `images` are the products of `rows` with the matrix.
    """
    xp = array_namespace(basis)
    if is_writeable_array(basis):
        basis[offset : offset + len(rows)] = rows
        used_rows = basis[: offset + len(rows)]
    else:
        used_rows = basis = basis.at[offset + xp.arange(len(rows))].set(rows)
    squared_norms = xp.sum(images * images, axis=1, keepdims=True)
    # Once the Krylov space is invariant, a perturbation above the rounding error supplies new
    # directions. It continues the Krylov space of a cyclic shift, whose eigenvalues are distinct.
    perturbation_norms = _PERTURBATION_ULPS * xp.finfo(rows.dtype).eps * xp.sqrt(squared_norms + 1)
    residual = project_out(images + perturbation_norms * xp.roll(rows, 1, axis=1), used_rows)
    # A residual of pure rounding error can lie mostly within the space. A single projection would
    # then amplify the basis's own loss of orthogonality in every step.
    next_rows = project_out(_orthonormalize_rows(residual), used_rows)
    next_rows = _orthonormalize_rows(project_out(next_rows, used_rows))
    step = LanczosStep(rows @ images.mT, next_rows @ images.mT, xp.sum(squared_norms))
    return basis, next_rows, step


def project_out(rows: Array, basis: Array) -> Array:
    """Return the components of `rows` that are orthogonal to the orthonormal rows of `basis`."""
    return rows - (rows @ basis.mT) @ basis


def _orthonormalize_rows(rows: Array) -> Array:
    return array_namespace(rows).linalg.qr(rows.mT)[0].mT


def compute_quadrature(steps: Sequence[LanczosStep]) -> LanczosQuadrature:
    """Return the block Gauss rule of `steps`, whose coefficients must be NumPy arrays."""
    block_size = len(steps[0].diagonal)
    dimension = len(steps) * block_size
    projection = np.zeros((dimension + block_size, dimension))  # its lower triangle
    for start, step in zip(range(0, dimension, block_size), steps, strict=True):
        end = start + block_size
        projection[start:end, start:end] = step.diagonal
        projection[end : end + block_size, start:end] = step.coupling
    nodes, vectors = np.linalg.eigh(projection[:dimension])
    residual_norms = np.linalg.norm(steps[-1].coupling @ vectors[-block_size:], axis=0)
    order = max(block_size, dimension - block_size)
    return LanczosQuadrature(
        nodes=nodes,
        masses=np.mean(vectors[:block_size] ** 2, axis=0),
        is_converged=residual_norms < _MAX_RELATIVE_RESIDUAL * nodes,
        last_increase=float(nodes[-1] - np.linalg.eigvalsh(projection[:order, :order])[-1]),
        traces=np.array([np.trace(projection), sum(float(step.squared_norm) for step in steps)]),
        step_count=len(steps),
    )
