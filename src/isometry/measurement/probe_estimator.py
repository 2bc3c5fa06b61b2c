"""The probe estimator: Hutchinson-style estimates from a Jacobian's products with random vectors.

An estimate combines a *sampler*, which returns probes v with E[v v^T] = I as the rows of a matrix,
and an *integrand*, which reduces the products of those probes to the estimate.

For S = J J^T, the ratio v.Sv / v.v estimates the mean of s^2, and the squared tangent of the angle
between v and Sv estimates the spread, Var(s^2) / E[s^2]^2.

Samplers and integrands use the array API and never read a value on the host, so they can run within
`Backend.run_program`. A result that cannot be computed is NaN.
"""

import math
from collections.abc import Callable
from typing import Any

from array_api_compat import array_namespace, device as get_device

from isometry.array_types import Array
from isometry.graph.backend import Backend, DeviceGenerator
from isometry.linalg.lanczos import RowOperator, project_out

type Sampler = Callable[[int], Array]  # maps the length of a probe to the matrix of probes


def estimate_with_probes[T](integrand: Callable[[Array], T], sampler: Sampler, size: int) -> T:
    """Return the value of `integrand` on probes of length `size` from `sampler`."""
    return integrand(sampler(size))


def create_gaussian_sampler(generator: DeviceGenerator, probe_count: int, dtype: Any) -> Sampler:
    """Return a sampler of `probe_count` standard normal probes of `dtype` from `generator`."""
    return lambda size: generator.sample_normal((probe_count, size), dtype)


def create_deflated_sampler(sampler: Sampler, basis: Array, dimension: int) -> Sampler:
    """Return a sampler for the orthogonal complement of the `dimension` nonzero rows of `basis`.

    `sampler` must be Gaussian. The probes are uniform on a sphere, whose radius makes E[v v^T] the
    projection on that complement.
    """
    xp = array_namespace(basis)

    def sample_probes(size: int) -> Array:
        probes = project_out(sampler(size), basis)
        squared_norms = xp.sum(probes * probes, axis=1, keepdims=True)
        return probes * xp.sqrt(
            (size - dimension) / xp.where(squared_norms > 0, squared_norms, 1.0)
        )

    return sample_probes


def create_rademacher_sampler(generator: DeviceGenerator, probe_count: int, dtype: Any) -> Sampler:
    """Return a sampler of `probe_count` probes of `dtype`, with random signs from `generator`."""
    return lambda size: generator.sample_signs((probe_count, size), dtype)


def compute_quadratic_forms(probes: Array, images: Array) -> Array:
    """Return the row (v.Av, v.A^2v) for each row v of `probes`, whose `images` are Av.

    This integrand estimates the traces of a symmetric matrix A and of its square.
    """
    xp = array_namespace(probes)
    return xp.stack([xp.sum(probes * images, axis=1), xp.sum(images * images, axis=1)], axis=1)


def compute_rms_gain(multiply: RowOperator, probes: Array) -> Array:
    """Return the norm of `multiply(probes)` over the expected norm of `probes`.

    This integrand estimates the root mean square of the singular values.
    """
    xp = array_namespace(probes)
    products, magnitude = rescale_array(multiply(probes))
    return magnitude * xp.sqrt(_compute_inner_product(products, products) / math.prod(probes.shape))


def normalize_rows(backend: Backend, rows: Array) -> tuple[Array, Array]:
    """Return `rows` scaled to a total norm of 1, and the logarithm of their squared norm.

    Zero stays zero, and the logarithm is NaN if `rows` are not finite. With this step after each
    factor, the length of a product is not limited by the range of the dtype.
    """
    xp = backend.xp
    magnitude = _compute_magnitude(backend, rows)
    rows = rows / xp.where(magnitude > 0, magnitude, 1.0)  # so that the squares stay in range
    squared_norm = backend.compute_squared_norm(rows)
    log_squared_norm = xp.log(squared_norm) + 2 * xp.log(xp.astype(magnitude, squared_norm.dtype))
    rows *= xp.astype(xp.where(squared_norm > 0, squared_norm, 1.0) ** -0.5, rows.dtype)
    return rows, log_squared_norm


def compute_squared_tangent(backend: Backend, signs: Array, products: Array) -> Array:
    """Return tan^2 of the angle between the probes `signs` and their `products` with S.

    The result is NaN if `products` are zero.
    """
    xp = backend.xp
    products = _promote_to_single(products)
    products = products / _compute_magnitude(backend, products)
    products *= xp.asarray(signs, device=get_device(products))  # maps the probes to a constant
    projection = xp.mean(products)
    products -= projection
    residual = backend.compute_squared_norm(products) / math.prod(products.shape)
    return residual / xp.abs(projection) ** 2


def _compute_magnitude(backend: Backend, rows: Array) -> Array:
    xp = backend.xp
    if xp.isdtype(rows.dtype, "complex floating"):
        return xp.max(xp.abs(rows))
    minimum, maximum = backend.compute_extrema(rows)
    return xp.maximum(maximum, -minimum)


def _promote_to_single(rows: Array) -> Array:
    xp = array_namespace(rows)
    return xp.astype(rows, xp.float32) if rows.dtype.itemsize < 4 else rows


def rescale_array(array: Array) -> tuple[Array, Array]:
    """Return `array` over its largest magnitude, so that powers stay in range, and that value."""
    xp = array_namespace(array)
    array = _promote_to_single(array)
    magnitude = xp.maximum(xp.max(array), -xp.min(array))
    return array / xp.where(magnitude == 0, 1.0, magnitude), magnitude


def _compute_inner_product(left: Array, right: Array) -> Array:
    return array_namespace(left).sum(left * right)
