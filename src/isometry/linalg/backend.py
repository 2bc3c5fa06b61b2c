"""Array backends (NumPy on the host, PyTorch or JAX on a device) and their BLAS thread pools.

NumPy, SciPy and each framework have their own thread pool. Idle threads busy-wait, so code that
alternates between two pools is slow. `invert_upper_triangular` and `limit_numpy_threads` avoid that
contention.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
lazy from scipy.linalg import blas, get_lapack_funcs
lazy from threadpoolctl import ThreadpoolController

from isometry.array_types import Array, FloatArray
from isometry.errors import InvalidInput

# Up to this size SciPy's trtri starts no threads, and recursion saves no time.
_MAX_DIRECT_INVERSE_SIZE = 64
_MAX_QUOTED_ERROR_LENGTH = 150


@dataclass(frozen=True)
class ArrayBackend:
    """The float64 array operations of one library on one device, with a seeded generator.

    Attributes:
        xp: The array namespace, `numpy`, `torch` or `jax.numpy`.
        from_numpy: Copies a NumPy array to the device.
        to_numpy: Copies an array to the host.
        sample_normal: Samples standard normal entries, given the shape as separate arguments.
        sample_uniform: Samples entries in [0, 1) in the same way.
        create_zeros: Allocates zeros in the same way.
        solve_rows: Maps (upper, rows) to rows @ inv(upper) on the host. `upper` is triangular.
        compute_singular_values: Returns the singular values of a matrix in descending order, on the
            host. It must use the QR algorithm, which preserves those of a graded matrix.
    """

    xp: Any
    from_numpy: Callable[[FloatArray], Array]
    to_numpy: Callable[[Array], FloatArray]
    sample_normal: Callable[..., Array]
    sample_uniform: Callable[..., Array]
    create_zeros: Callable[..., Array]
    solve_rows: Callable[[Array, FloatArray], FloatArray]
    compute_singular_values: Callable[[Array], FloatArray]


def create_numpy_backend(rng: np.random.Generator) -> ArrayBackend:
    """Return the NumPy backend that samples from `rng`."""
    return ArrayBackend(
        xp=np,
        from_numpy=np.asarray,
        to_numpy=np.asarray,
        sample_normal=lambda *shape: rng.standard_normal(shape),
        sample_uniform=lambda *shape: rng.random(shape),
        create_zeros=lambda *shape: np.zeros(shape),
        solve_rows=_solve_rows,
        compute_singular_values=np.linalg.svdvals,
    )


def _solve_rows(upper: FloatArray, rows: FloatArray) -> FloatArray:
    lower = np.asfortranarray(upper.T)
    return np.array([blas.dtrsv(lower, row, lower=True) for row in rows])


HOST_BACKEND = create_numpy_backend(np.random.default_rng(0))  # for code that samples nothing


def create_torch_backend(rng: np.random.Generator, device: str) -> ArrayBackend:
    """Return the PyTorch backend on `device`, with its own generator seeded from `rng`."""
    try:
        import torch
    except ImportError:
        raise InvalidInput(
            f"device={device!r} requires PyTorch. Install isometry's torch extra."
        ) from None
    try:
        generator = torch.Generator(device).manual_seed(int(rng.integers(2**63)))
        torch.zeros(1, dtype=torch.float64, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        reason = str(error).splitlines()[0][:_MAX_QUOTED_ERROR_LENGTH]
        raise InvalidInput(f"cannot use device={device!r}: {reason}") from None
    options: dict[str, Any] = {"dtype": torch.float64, "device": device}

    def from_numpy(values: FloatArray) -> Array:
        return torch.as_tensor(values, dtype=torch.float64, device="cpu").to(device)

    def solve_rows(upper: Array, rows: FloatArray) -> FloatArray:
        solution = torch.linalg.solve_triangular(upper, from_numpy(rows), upper=True, left=False)
        return solution.cpu().numpy()

    def compute_singular_values(matrix: Array) -> FloatArray:
        is_cusolver = matrix.is_cuda and torch.version.hip is None
        return torch.linalg.svdvals(matrix, driver="gesvd" if is_cusolver else None).cpu().numpy()

    return ArrayBackend(
        xp=torch,
        from_numpy=from_numpy,
        to_numpy=lambda tensor: tensor.cpu().numpy(),
        sample_normal=lambda *shape: torch.randn(shape, generator=generator, **options),
        sample_uniform=lambda *shape: torch.rand(shape, generator=generator, **options),
        create_zeros=lambda *shape: torch.zeros(shape, **options),
        solve_rows=solve_rows,
        compute_singular_values=compute_singular_values,
    )


def create_jax_backend(
    rng: np.random.Generator, compute_svd: Callable[[Array], Array]
) -> ArrayBackend:
    """Return the backend on JAX's default device, for use while 64-bit types are enabled.

    It samples from `rng` on the host. `compute_svd` returns singular values on the device.
    """
    import jax

    xp = jax.numpy

    def solve_rows(upper: Array, rows: FloatArray) -> FloatArray:
        return np.array(jax.lax.linalg.triangular_solve(upper, xp.asarray(rows)))

    return ArrayBackend(
        xp=xp,
        from_numpy=lambda values: xp.asarray(values, float),
        to_numpy=np.array,
        sample_normal=lambda *shape: xp.asarray(rng.standard_normal(shape)),
        sample_uniform=lambda *shape: xp.asarray(rng.random(shape)),
        create_zeros=lambda *shape: xp.zeros(shape),
        solve_rows=solve_rows,
        compute_singular_values=lambda matrix: np.array(compute_svd(matrix)),
    )


def invert_upper_triangular(upper: FloatArray) -> FloatArray:
    """Return the inverse of the upper triangular NumPy matrix `upper`.

    NumPy has no such routine, and SciPy's runs on another thread pool. The recursion on 2 x 2
    blocks does nearly all the work in NumPy's matrix products.
    """
    if len(upper) <= _MAX_DIRECT_INVERSE_SIZE:
        return get_lapack_funcs("trtri", (upper,))(upper.T, lower=True)[0].T
    half = len(upper) // 2
    inverse = np.zeros_like(upper)
    inverse[:half, :half] = top_left = invert_upper_triangular(upper[:half, :half])
    inverse[half:, half:] = bottom_right = invert_upper_triangular(upper[half:, half:])
    inverse[:half, half:] = top_left @ -(upper[:half, half:] @ bottom_right)
    return inverse


_thread_limit_lock = threading.Lock()
_thread_limit = ExitStack()
_thread_limit_reference_count = 0


@cache
def _get_openblas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")


@contextmanager
def limit_numpy_threads() -> Iterator[None]:
    """Limit OpenBLAS to one thread, for loops that alternate between NumPy and a framework.

    The limit is process-wide and reference-counted: the last context to exit restores the pool.
    """
    global _thread_limit_reference_count
    with _thread_limit_lock:
        if not _thread_limit_reference_count:
            _thread_limit.enter_context(_get_openblas_controller().limit(limits=1))
        _thread_limit_reference_count += 1
    try:
        yield
    finally:
        with _thread_limit_lock:
            _thread_limit_reference_count -= 1
            if not _thread_limit_reference_count:
                _thread_limit.close()
