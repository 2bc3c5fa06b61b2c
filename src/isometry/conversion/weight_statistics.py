"""The statistics that identify the law of a weight matrix W, computed on the model's device.

G is the smaller of W W^T and W^T W, scaled to a mean eigenvalue of 1. The variance of its
eigenvalues is the squared norm of G - I over the rank, and a few Lanczos steps give a lower bound
on the largest. So W needs no factorization, and G is formed only if that is cheaper than products
with W. At most one matrix at a time is converted to single precision.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device as get_device

from isometry.array_types import Array
from isometry.graph.backend import Backend
from isometry.measurement.probe_estimator import rescale_array

_MAX_FORMED_GRAM_RANK = 1024
# The probes of a larger Gram matrix have this many entries in all. The variance of its eigenvalues
# then has a relative standard error of 0.5%.
_PROBE_ENTRY_COUNT = 2**18
_STEPS_PER_PROGRAM = 2  # balances the time to compile a program against that to dispatch it
_SAMPLE_LENGTH = 64  # two samples of random signs agree on this many entries once in 2^64


class EntryStatistics(NamedTuple):
    """The moments of the entries x of an array, as scalars. `kurtosis` is E x^4 / (E x^2)^2."""

    mean: Array
    rms: Array
    kurtosis: Array


class MatrixStatistics(NamedTuple):
    """The small arrays that summarize a weight matrix.

    Attributes:
        entries: The moments of its entries.
        samples: Four rows of entries: those that start its first and its second half, in the
            order of its rows and then in the order of its columns.
        spread: The variance of the eigenvalues of G.
        lanczos_coefficients: The diagonal and the off-diagonal of the Lanczos matrix of G, as the
            two columns of consecutive arrays.
    """

    entries: EntryStatistics
    samples: Array
    spread: Array
    lanczos_coefficients: tuple[Array, ...] = ()


class _LanczosState(NamedTuple):
    """The current unit `vector`, and the previous one times the off-diagonal between them."""

    vector: Array
    previous_term: Array


def compute_entry_statistics(array: Array) -> EntryStatistics:
    """Return the moments of the entries of `array`."""
    return _compute_scaled_moments(*rescale_array(array))


def _compute_scaled_moments(scaled: Array, magnitude: Array) -> EntryStatistics:
    xp = array_namespace(scaled)
    powers = scaled * scaled
    mean_square = xp.mean(powers)
    powers *= powers
    return EntryStatistics(
        mean=magnitude * xp.mean(scaled),
        rms=magnitude * xp.sqrt(mean_square),
        kurtosis=xp.mean(powers) / xp.where(mean_square > 0, mean_square * mean_square, 1.0),
    )


def compute_matrix_statistics(matrix: Array, backend: Backend) -> MatrixStatistics:
    """Return the statistics of `matrix`, as arrays of `backend`. Nothing is read on the host."""
    statistics, operand, state = backend.run_program(partial(_summarize_matrix, backend), matrix)
    # The eigenvalues at the edge of the spectrum are about rank^(-2/3) apart, and Lanczos resolves
    # a gap in a number of steps that is proportional to its inverse square root.
    step_count = 4 + 2 * min(matrix.shape) ** (1 / 3)
    run_steps = backend.compile_program(_run_lanczos_steps)
    coefficients = []
    for _ in range(math.ceil(step_count / _STEPS_PER_PROGRAM)):
        state, new_coefficients = run_steps(operand, state)
        coefficients.append(new_coefficients)
    return statistics._replace(lanczos_coefficients=tuple(coefficients))


def estimate_largest_eigenvalue(statistics: MatrixStatistics) -> float:
    """Return the largest Ritz value in the host's `statistics`, a lower bound on that of G."""
    diagonal, off_diagonal = np.concatenate(statistics.lanczos_coefficients, dtype=float).T
    return float(np.linalg.eigvalsh(np.diag(diagonal) + np.diag(off_diagonal[:-1], -1))[-1])


def is_mirrored(statistics: MatrixStatistics) -> bool:
    """Return whether the host's `statistics` show that half of the rows or columns are negated."""
    first_halves, second_halves = statistics.samples[::2], statistics.samples[1::2]
    return bool(((first_halves == -second_halves).all(axis=1) & first_halves.any(axis=1)).any())


def compute_fingerprint(statistics: MatrixStatistics) -> frozenset[bytes]:
    """Return a key from the host's `statistics` that a matrix shares with its transpose."""
    return frozenset(entries.tobytes() for entries in statistics.samples[::2])


def _summarize_matrix(
    backend: Backend, matrix: Array
) -> tuple[MatrixStatistics, Array, _LanczosState]:
    """Return most statistics of `matrix`, the operand of `_multiply_gram`, and a random start."""
    xp = backend.xp
    scaled, magnitude = rescale_array(matrix)
    entries = _compute_scaled_moments(scaled, magnitude)
    wide = scaled if len(matrix) <= matrix.shape[1] else scaled.T
    rank, length = wide.shape
    wide *= magnitude / xp.where(magnitude > 0, entries.rms * math.sqrt(length), 1.0)

    is_formed = rank <= _MAX_FORMED_GRAM_RANK
    probe_shape = 1 if is_formed else math.ceil(_PROBE_ENTRY_COUNT / rank), rank
    probes = backend.create_generator(0).sample_signs(probe_shape, xp.float32)
    probes = xp.asarray(probes, dtype=wide.dtype, device=get_device(wide))
    if is_formed:
        operand = wide @ wide.T
        deviations = operand - xp.eye(rank, dtype=wide.dtype, device=get_device(wide))
        spread = xp.sum(deviations * deviations) / rank
    else:
        operand = wide
        deviations = _multiply_gram(operand, probes) - probes
        spread = xp.sum(deviations * deviations) / math.prod(probe_shape)

    samples = xp.astype(xp.stack([*_sample_halves(matrix), *_sample_halves(matrix.T)]), wide.dtype)
    statistics = MatrixStatistics(entries, samples, spread)
    start = probes[0] / math.sqrt(rank)
    return statistics, operand, _LanczosState(start, xp.zeros_like(start))


def _multiply_gram(operand: Array, rows: Array) -> Array:
    """Return `rows` @ G. `operand` is G if its rank is small, and otherwise the wide, scaled W."""
    products = rows @ operand
    return products if len(operand) <= _MAX_FORMED_GRAM_RANK else products @ operand.T


def _run_lanczos_steps(operand: Array, state: _LanczosState) -> tuple[_LanczosState, Array]:
    """Return the state and the coefficients after more steps on `_multiply_gram` of `operand`.

    Without reorthogonalization, the largest Ritz value still converges from below (Paige, 1980).
    """
    xp = array_namespace(operand)
    vector, previous_term = state
    coefficients = []
    for _ in range(_STEPS_PER_PROGRAM):
        residual = _multiply_gram(operand, vector) - previous_term
        diagonal = residual @ vector
        residual = residual - diagonal * vector
        off_diagonal = xp.linalg.vector_norm(residual)
        previous_term = off_diagonal * vector
        vector = residual / (off_diagonal + 1e-20)  # the residual is 0 in an invariant subspace
        coefficients += [diagonal, off_diagonal]
    return _LanczosState(vector, previous_term), xp.reshape(xp.stack(coefficients), (-1, 2))


def _sample_halves(matrix: Array) -> list[Array]:
    """Return the leading entries of the first and of the second half of the rows of `matrix`."""
    xp = array_namespace(matrix)
    half = len(matrix) // 2
    row_count = max(1, min(half, math.ceil(_SAMPLE_LENGTH / matrix.shape[1])))
    samples = []
    for first_row in (0, half):
        entries = xp.reshape(matrix[first_row : first_row + row_count, :_SAMPLE_LENGTH], (-1,))
        repeat_count = math.ceil(_SAMPLE_LENGTH / len(entries))
        samples.append(xp.tile(entries, (repeat_count,))[:_SAMPLE_LENGTH])
    return samples
