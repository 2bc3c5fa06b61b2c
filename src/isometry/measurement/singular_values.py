"""The two dense methods for the singular values of one Jacobian.

- "exact": the SVD of the dense matrix, which resolves values down to a fraction of the largest.
- "product": an accurate product of the Jacobians of the layers, which resolves every ln s.

A method returns None if the precision of its problem is too low, so that the caller can raise it.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace, is_torch_array

from isometry.array_types import Array, FloatArray
from isometry.errors import UnsupportedModel
from isometry.graph.backend import NotTransposable
from isometry.graph.primitives import Elementwise, Node
from isometry.graph.replay import Replay
from isometry.graph.subgraph import Subgraph
from isometry.linalg.backend import (
    ArrayBackend,
    create_jax_backend,
    create_numpy_backend,
    create_torch_backend,
    limit_numpy_threads,
)
from isometry.linalg.lanczos import RowOperator
from isometry.linalg.product import AccurateProduct
from isometry.measurement.jacobian import JacobianOperator, compute_required_values
from isometry.measurement.probe_estimator import compute_rms_gain
from isometry.measurement.problem import JacobianProblem
from isometry.measurement.refinement import refine_smallest_values
from isometry.measurement.rounding import (
    FLOAT32_LIMITS,
    MAX_PRODUCT_ERROR,
    RESOLUTION_FACTOR,
    check_products,
    get_limits,
)
from isometry.validation import create_generator

DEFAULT_TOLERANCE = 0.01  # the relative standard error of the Lanczos moments, over all examples

_MIN_UNSATURATED_NORM = 0.05  # derivatives of order 1 give a largest singular value above this
_MAX_ERROR_PROBE_COUNT = 4
_MAX_ERROR_PROBE_ENTRIES = 2**18  # computed for all of those probes
_BYTES_PER_PRODUCT_ENTRY = 120  # an accurate product holds many matrices of the same size
# JAX compiles each operation of a product for each new rank, so a product whose factors have fewer
# entries than this in total is accumulated on the host.
_MIN_COMPILED_PRODUCT_ENTRIES = 2**25
_GAIN_PROBE_COUNT = 2  # for the scale of a factor of an accurate product
# Upper bounds on the cost of a JVP in VJPs: by transposition, and by central differences.
_TRANSPOSED_JVP_COST = 2
_DIFFERENCE_JVP_COST = 4


@dataclass(frozen=True)
class ExampleSpectrum:
    """The singular values s of the Jacobian of one example.

    Attributes:
        log_values: ln s in ascending order, with -inf for the values below the floor.
        method: "exact", "product" or "lanczos".
        error: The error in each resolved ln s, or NaN for "lanczos".
        log_floor: The logarithm of the smallest s that could be resolved.
        moments: For "lanczos", independent estimates of E s^2 and E s^4, one pair per row, in
            units of the largest s.
        product_error: The relative rounding error in a product with the Jacobian.
    """

    log_values: FloatArray
    method: str
    error: float
    log_floor: float = -math.inf
    moments: FloatArray | None = None
    product_error: float = 0.0


class MatrixValues(NamedTuple):
    """The singular values of a matrix.

    Attributes:
        scale: The largest magnitude of an entry.
        values: The singular values over `scale` in ascending order, or zeros if `scale` is out of
            the range of the precision.
    """

    scale: float
    values: FloatArray


def compute_dense_svd(
    problem: JacobianProblem, check_rounding: bool, allow_refinement: bool
) -> ExampleSpectrum | None:
    """Return the spectrum of `problem` from its dense matrix, or else from an accurate product.

    With `check_rounding`, a float32 result that saturation could have corrupted is compared with
    products in float64. With `allow_refinement`, a few values that float32 does not resolve may be
    recomputed in float64 without the others.
    """
    matrix, is_transposed = _compute_dense_matrix(problem)
    matrix_values = compute_matrix_values(problem, matrix)
    has_fallback = _supports_accurate_product(problem) or problem.can_raise_precision
    spectrum = create_exact_spectrum(problem, matrix_values, allow_floor=not has_fallback)
    if spectrum is None and allow_refinement and not is_transposed:
        values = refine_smallest_values(problem, matrix, matrix_values.values * matrix_values.scale)
        if values is not None:
            spectrum = ExampleSpectrum(np.log(values), "exact", FLOAT32_LIMITS.max_relative_error)
    if spectrum is not None:
        is_suspect = check_rounding and _can_hide_saturation(spectrum, problem)
        if is_suspect and not _is_matrix_accurate(problem, matrix, is_transposed):
            return None
        return spectrum
    del matrix
    if problem.can_raise_precision:
        return None
    spectrum = _compute_accurate_product(problem)
    if spectrum.error < math.inf:
        return spectrum
    # Some values are pure rounding error, such as those that a norm removes. The rest are valid
    # above a floor.
    return create_exact_spectrum(problem, matrix_values, allow_floor=True)


def _compute_dense_matrix(problem: JacobianProblem) -> tuple[Array, bool]:
    """Return the Jacobian of `problem` on the device, and whether it is transposed."""
    input_size = problem.subgraph.start.size
    output_size = problem.subgraph.end.size
    if output_size > _TRANSPOSED_JVP_COST * input_size:
        allow_differences = output_size > _DIFFERENCE_JVP_COST * input_size
        jvp = partial(problem.jacobian.jvp, allow_differences=allow_differences)
        try:
            matrix = problem.multiply_identity(jvp, input_size)
        except NotTransposable:
            pass
        else:
            problem.jacobian.validate_jvp()
            return matrix, True
    return problem.multiply_identity(problem.jacobian.vjp, output_size), False


def compute_matrix_values(problem: JacobianProblem, matrix: Array) -> MatrixValues:
    """Return the singular values of `matrix`, which has the precision of `problem`."""
    backend = problem.backend
    compute_svd: Callable[[Array], Array] = backend.compute_singular_values
    is_on_host = backend.computes_on_host("float64")
    if is_on_host:  # NumPy shares the memory, and its LAPACK is faster than either framework's
        matrix = backend.to_numpy(matrix)
        compute_svd = np.linalg.svdvals

    def evaluate_program(program: Callable[..., Array], *arguments: Any) -> FloatArray:
        if is_on_host:
            return program(*arguments)
        with backend.use_precision("float64"):
            return backend.to_host(backend.run_program(program, *arguments))

    scale = float(evaluate_program(_compute_max_magnitude, matrix))
    if not get_limits(problem).min_matrix_scale < scale < math.inf:
        return MatrixValues(scale, np.zeros(min(matrix.shape)))
    # A Gram matrix in float64 keeps all the accuracy of float32 entries, and is faster.
    decompose = compute_svd if problem.is_float64 else _compute_values_from_gram
    values = evaluate_program(partial(_decompose_scaled_matrix, decompose), matrix, scale)
    return MatrixValues(scale, np.sort(values))


def _compute_max_magnitude(matrix: Array) -> Array:
    xp = array_namespace(matrix)
    return xp.maximum(xp.max(matrix), -xp.min(matrix))


def _decompose_scaled_matrix(
    decompose: Callable[[Array], Array], matrix: Array, scale: float
) -> Array:
    xp = array_namespace(matrix)
    scaled = xp.astype(matrix, xp.float64)
    scaled /= scale
    return decompose(scaled)


def _compute_values_from_gram(matrix: Array) -> Array:
    xp = array_namespace(matrix)
    gram = matrix @ matrix.T if len(matrix) <= matrix.shape[1] else matrix.T @ matrix
    return xp.sqrt(xp.clip(xp.linalg.eigvalsh(gram), min=0.0))


def create_exact_spectrum(
    problem: JacobianProblem, matrix_values: MatrixValues, allow_floor: bool
) -> ExampleSpectrum | None:
    """Return the spectrum with `matrix_values`, which were computed in the precision of `problem`.

    If the smallest values are inaccurate, the result is None, or with `allow_floor` it reports
    them as zero.
    """
    limits = get_limits(problem)
    scale, values = matrix_values
    if not limits.min_matrix_scale < scale < math.inf:
        if not allow_floor:
            return None
        if not scale < 1:
            raise UnsupportedModel(f"the Jacobian must be finite in float64, got an entry {scale}")
        log_values = np.full(len(values), -np.inf)
        return ExampleSpectrum(log_values, "exact", 0.0, math.log(limits.min_matrix_scale))
    rounding_error = limits.rounding_error * values[-1]
    if rounding_error > limits.max_relative_error * values[0] and not allow_floor:
        return None
    floor = RESOLUTION_FACTOR * rounding_error
    is_resolved = values > floor
    log_values = np.where(is_resolved, np.log(np.maximum(values, rounding_error) * scale), -np.inf)
    log_floor = -math.inf if is_resolved.all() else math.log(floor * scale)
    return ExampleSpectrum(log_values, "exact", rounding_error / values[is_resolved][0], log_floor)


def _can_hide_saturation(spectrum: ExampleSpectrum, problem: JacobianProblem) -> bool:
    """Return whether saturated units could leave `spectrum` well conditioned.

    They make the Jacobian of `problem` ill conditioned unless it is much narrower than the widest
    layer, or they reduce all of its singular values.
    """
    is_narrow = 4 * len(spectrum.log_values) <= problem.max_node_size
    return is_narrow or spectrum.log_values[-1] < math.log(_MIN_UNSATURATED_NORM)


def _is_matrix_accurate(problem: JacobianProblem, matrix: Array, is_transposed: bool) -> bool:
    """Return whether products with `matrix`, the Jacobian of `problem`, agree with float64."""
    if not problem.can_raise_precision:
        return True
    affordable_count = _MAX_ERROR_PROBE_ENTRIES // (problem.subgraph.size or 1)
    probe_count = max(1, min(_MAX_ERROR_PROBE_COUNT, affordable_count, problem.chunk_size))
    vjp = partial(problem.backend.run_program, partial(_multiply_matrix, is_transposed), matrix)
    return check_products(problem, vjp, probe_count).error < MAX_PRODUCT_ERROR


def _multiply_matrix(is_transposed: bool, matrix: Array, rows: Array) -> Array:
    return rows @ (matrix.T if is_transposed else matrix)


def _supports_accurate_product(problem: JacobianProblem) -> bool:
    """Return whether `problem` is a float64 chain of layers whose product fits in the budget."""
    entry_count = max(node.size for node in problem.cut_nodes) * problem.subgraph.end.size
    is_chain = problem.is_float64 and len(problem.cut_nodes) > 2
    return is_chain and _BYTES_PER_PRODUCT_ENTRY * entry_count <= problem.available_bytes


@limit_numpy_threads()
def _compute_accurate_product(problem: JacobianProblem) -> ExampleSpectrum:
    """Return the spectrum of J^T for `problem`, accumulated by layer from the output backward."""
    graph = problem.subgraph.graph
    layers = [Subgraph(graph, start, end) for start, end in itertools.pairwise(problem.cut_nodes)]
    values = compute_required_values(problem.replay, layers)
    arrays = _create_array_backend(problem, values[problem.subgraph.start])
    product = AccurateProduct(problem.subgraph.end.size, arrays)
    for layer in reversed(layers):
        vjp: RowOperator = JacobianOperator(problem.replay, layer, values).vjp
        vjp = problem.create_chunked_operator(vjp, problem.chunk_size)
        if arrays.xp is np:
            vjp = partial(_multiply_on_host, vjp, problem.replay, layer.end)
        is_elementwise = all(isinstance(node.primitive, Elementwise) for node in layer.nodes)
        if is_elementwise and layer.start.shape == layer.end.shape:
            [diagonal] = arrays.to_numpy(vjp(arrays.from_numpy(np.ones((1, layer.end.size)))))
            _validate_derivative(diagonal, layer)
            with np.errstate(divide="ignore"):
                product.scale_rows(np.log(np.abs(diagonal)), np.sign(diagonal), is_free=False)
        else:
            probes = arrays.sample_normal(_GAIN_PROBE_COUNT, layer.end.size)
            with np.errstate(invalid="ignore"):
                gain = float(compute_rms_gain(vjp, probes))
            _validate_derivative(gain, layer)
            product.multiply_operator(
                partial(_multiply_columns, vjp), layer.start.size, gain or 1.0
            )
    log_values = product.compute_log_singular_values()
    return ExampleSpectrum(log_values, "product", product.error)


def _create_array_backend(problem: JacobianProblem, point: Array) -> ArrayBackend:
    """Return the linear algebra for the accurate product of `problem`, whose input is `point`."""
    backend = problem.backend
    rng = create_generator(0)
    entry_count = problem.subgraph.end.size * sum(node.size for node in problem.cut_nodes)
    is_compilation_slower = (
        backend.compiles_programs and entry_count < _MIN_COMPILED_PRODUCT_ENTRIES
    )
    if backend.computes_on_host("float64") or is_compilation_slower:
        return create_numpy_backend(rng)
    if is_torch_array(point):
        return create_torch_backend(rng, point.device)
    return create_jax_backend(rng, backend.compute_singular_values)


def _multiply_on_host(
    multiply: RowOperator, replay: Replay, like: Node, rows: FloatArray
) -> FloatArray:
    products = replay.backend.to_numpy(multiply(replay.to_array(rows, like)))
    return np.require(products, requirements="W")


def _validate_derivative(values: FloatArray | float, layer: Subgraph) -> None:
    if not np.isfinite(values).all():
        raise UnsupportedModel(f"the derivative of layer {layer.end.label} is not finite")


def _multiply_columns(multiply: RowOperator, columns: Array) -> Array:
    return multiply(columns.T).T
