"""The "lanczos" method: the spectrum of a Jacobian J from its products with a few hundred vectors.

Lanczos quadrature on the smaller of J J^T and J^T J gives the distribution. The moments are
deflated as in Hutch++ (Meyer et al., 2021): the Krylov space contains the largest eigenvalues, so
their contribution is exact, and random probes cover only its complement, with a small variance.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from isometry.array_types import Array, FloatArray
from isometry.errors import InvalidInput, UnsupportedModel
from isometry.graph.primitives import Node
from isometry.graph.replay import Replay
from isometry.linalg.backend import limit_numpy_threads
from isometry.linalg.lanczos import KrylovSpace, LanczosQuadrature, RowOperator, compute_quadrature
from isometry.measurement.probe_estimator import (
    compute_quadratic_forms,
    create_deflated_sampler,
    create_gaussian_sampler,
)
from isometry.measurement.problem import JacobianProblem
from isometry.measurement.quantiles import CdfEstimate, average_block_rules, estimate_cdf
from isometry.measurement.rounding import (
    FLOAT64_LIMITS,
    MAX_PRODUCT_ERROR,
    RESOLUTION_FACTOR,
    check_products,
    get_limits,
)
from isometry.measurement.singular_values import DEFAULT_TOLERANCE, ExampleSpectrum

_DEFAULT_MAX_STEPS = 30  # at the default tolerance
_STEP_RANGE = (6, 120)
# After each of these fractions of its steps, the iteration stops if the largest eigenvalue has
# settled, and no cell of the quadrature, the one below the floor included, has much of the mass.
# A spectrum with a narrow peak inside its bulk takes all the steps.
_CHECKPOINT_FRACTIONS = (0.4, 0.6, 1.0)
_MAX_LAST_INCREASE = 2e-3
_MAX_CELL_MASS = 0.2
_MAX_PEAK_MASS = 0.025  # the curvature of a smooth density gives up to 0.02 after 12 steps
_FIRST_CELL_WIDTH = 1.5  # about pi / 2, in units of the largest value over the number of steps
_MIN_SPREAD = 0.01  # the tolerance on a smaller spread is relative to this
_BLOCK_SIZE_RANGE = (2, 8)
# The sampling error of the CDF falls with the number of singular values in all the examples, so
# the block shrinks for a larger matrix than this.
_MAX_FULL_BLOCK_MATRIX_SIZE = 4096
_PROBE_COUNT_RANGE = (16, 256)  # for one example; a small tolerance can exceed the maximum
_PROBE_BLOCK_RATIO = 4  # probes are independent, so they can use wider blocks and faster kernels
_WORKING_ROWS_PER_BLOCK_ROW = 32  # the probes and the temporary arrays of a step


@dataclass(frozen=True)
class _LanczosPlan:
    """The sizes of one estimate.

    Attributes:
        size: The size of the Gram matrix.
        block_size: The number of vectors in a Lanczos step.
        step_count: The maximum number of steps.
        requested_step_count: That number before its reduction for a small matrix.
        chunk_size: The number of vectors that pass through the model at once.
        probe_count_range: The minimum and the maximum number of probes for the moments.
        tolerance: The target relative error of the moments of this example.
    """

    size: int
    block_size: int
    step_count: int
    requested_step_count: int
    chunk_size: int
    probe_count_range: tuple[float, float]
    tolerance: float

    @property
    def probe_block_size(self) -> int:
        """The number of probes in the first block."""
        return _PROBE_BLOCK_RATIO * self.block_size


@limit_numpy_threads()
def estimate_with_lanczos(
    problem: JacobianProblem, rng: np.random.Generator, example_count: int, tolerance: float
) -> ExampleSpectrum | None:
    """Return the spectrum of `problem`, or None if its precision is too low.

    `rng` seeds the random vectors. `tolerance` is the target relative error of the moments after
    `example_count` examples are pooled.
    """
    plan = _create_plan(problem, example_count, tolerance)
    check = check_products(problem, problem.jacobian.vjp, min(plan.block_size, plan.chunk_size))
    if not check.error < MAX_PRODUCT_ERROR:
        return None
    scale = check.rms_gain * math.sqrt(problem.subgraph.end.size / plan.size)
    min_scale, max_scale = get_limits(problem).lanczos_scale_range
    if not min_scale < scale < max_scale:
        if problem.can_raise_precision:
            return None
        if scale != 0:
            raise UnsupportedModel(
                f"method='lanczos' requires an RMS singular value from {min_scale:g} to "
                f"{max_scale:g}, got {scale:.3g}. Measure the model in parts, with between=."
            )
        log_floor = math.log(FLOAT64_LIMITS.lanczos_scale_range[0])
        log_values = np.full(plan.size, -np.inf)
        return ExampleSpectrum(log_values, "lanczos", 0.0, log_floor, np.zeros((2, 2)))

    multiply = _create_gram_operator(problem, plan, scale)
    sample = partial(_sample_start_rows, problem.replay, problem.subgraph.end, plan)
    start_rows = problem.backend.run_program(sample, _draw_seed(rng))
    space = KrylovSpace(multiply, start_rows, plan.step_count, problem.backend.compile_program)
    quadrature, cdf, order = _resolve_distribution(problem, plan, space)
    moments = _estimate_moments(problem, plan, multiply, space, quadrature.traces, rng)
    del space

    values = cdf.compute_quantiles(plan.size)
    floor = _compute_floor(quadrature, order, get_limits(problem).rounding_error)
    max_eigenvalue = quadrature.nodes[-1]
    # The basis is orthonormal only up to the error of a long inner product, which affects the part
    # of the moments that is in its span.
    deflated_fraction = quadrature.traces[1] / (plan.size * moments[:, 1].mean())
    basis_error = (
        float(np.finfo(f"f{problem.itemsize}").eps) * math.sqrt(plan.size) * deflated_fraction
    )
    return ExampleSpectrum(
        log_values=np.where(values > floor, np.log(np.maximum(values, floor) * scale), -np.inf),
        method="lanczos",
        error=math.nan,
        log_floor=math.log(floor * scale) if values[0] <= floor else -math.inf,
        moments=moments / [max_eigenvalue, max_eigenvalue**2],
        product_error=max(check.error, basis_error, get_limits(problem).rounding_error),
    )


def _create_plan(problem: JacobianProblem, example_count: int, tolerance: float) -> _LanczosPlan:
    """Return the sizes that reach `tolerance` on `example_count` examples, within the budget."""
    size = min(problem.subgraph.start.size, problem.subgraph.end.size)
    target_steps = _DEFAULT_MAX_STEPS * DEFAULT_TOLERANCE / tolerance
    requested_step_count = round(np.clip(target_steps, *_STEP_RANGE))
    min_block_size, max_block_size = _BLOCK_SIZE_RANGE
    pooled_count = example_count * max(1.0, size / _MAX_FULL_BLOCK_MATRIX_SIZE)
    target_block_size = max(min_block_size, max_block_size / math.sqrt(pooled_count))

    basis_copies = 2 if problem.backend.compiles_programs else 1  # its arrays are immutable
    row_count = basis_copies * min(requested_step_count, size) + _WORKING_ROWS_PER_BLOCK_ROW
    bytes_per_block_row = problem.itemsize * row_count * size
    free_bytes = problem.available_bytes - problem.min_product_bytes
    if problem.budget_includes_model and bytes_per_block_row > free_bytes:
        required_bytes = problem.memory - free_bytes + bytes_per_block_row
        raise InvalidInput(
            f"method='lanczos' with tolerance={tolerance:g} requires about {required_bytes:,.0f} "
            f"bytes, more than memory={problem.memory:,.0f}"
        )
    block_size = int(max(1, min(target_block_size, free_bytes / bytes_per_block_row, size // 4)))
    tolerance *= math.sqrt(example_count)
    min_probe_count, max_probe_count = np.divide(_PROBE_COUNT_RANGE, math.sqrt(example_count))
    min_probe_count = max(min_probe_count, _PROBE_BLOCK_RATIO * min_block_size)
    return _LanczosPlan(
        size=size,
        block_size=block_size,
        step_count=max(1, min(requested_step_count, size // (2 * block_size))),
        requested_step_count=requested_step_count,
        chunk_size=problem.compute_chunk_size(reserved_bytes=block_size * bytes_per_block_row),
        probe_count_range=(
            min_probe_count,
            max(max_probe_count, 2 * min_probe_count, 1 / tolerance),
        ),
        tolerance=tolerance,
    )


def _create_gram_operator(
    problem: JacobianProblem, plan: _LanczosPlan, scale: float
) -> RowOperator:
    """Return the product with the smaller Gram matrix of the Jacobian over `scale`."""
    divide_rows = problem.backend.compile_program(_divide_rows)
    first, second = problem.jacobian.vjp, problem.jacobian.jvp
    if plan.size != problem.subgraph.end.size:
        first, second = second, first

    def multiply_gram(rows: Array) -> Array:
        # Only the short vectors are scaled, so the long ones are never copied.
        images = second(first(divide_rows(rows, scale)))
        return divide_rows(images, scale)

    return problem.create_chunked_operator(multiply_gram, plan.chunk_size)


def _divide_rows(rows: Array, divisor: float) -> Array:
    return rows / divisor


def _draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


def _sample_start_rows(replay: Replay, like: Node, plan: _LanczosPlan, seed: int) -> Array:
    generator = replay.backend.create_generator(seed)
    sampler = create_gaussian_sampler(generator, plan.block_size, replay.backend.xp.float32)
    return replay.to_array(sampler(plan.size), like)


def _resolve_distribution(
    problem: JacobianProblem, plan: _LanczosPlan, space: KrylovSpace
) -> tuple[LanczosQuadrature, CdfEstimate, int]:
    """Extend `space` as far as `plan` and the spectrum require.

    The result is its quadrature, the CDF of the singular values, and the effective number of steps.
    """
    has_peak = False
    for fraction in _CHECKPOINT_FRACTIONS:
        target_count = max(_STEP_RANGE[0], round(fraction * plan.requested_step_count))
        space.extend_to(min(target_count, plan.step_count))
        steps = problem.backend.to_host(space.steps)
        problem.jacobian.validate_jvp()
        if not all(np.isfinite(step.squared_norm) for step in steps):
            label = problem.subgraph.end.label
            raise UnsupportedModel(f"the derivative of layer {label} is not finite")
        quadrature = compute_quadrature(steps)
        is_complete = len(steps) == plan.step_count
        order = len(steps)
        if is_complete:  # a space that is half of a small matrix resolves more than its steps do
            order = max(order, min(plan.requested_step_count, _DEFAULT_MAX_STEPS))
        cdf = estimate_cdf(quadrature, order)
        has_largest = quadrature.last_increase <= _MAX_LAST_INCREASE * quadrature.nodes[-1]
        has_peak = has_peak or cdf.peak_mass > _MAX_PEAK_MASS
        if is_complete or (has_largest and not has_peak and cdf.max_cell_mass <= _MAX_CELL_MASS):
            break
    return quadrature, average_block_rules(steps) if has_peak else cdf, order


def _estimate_moments(
    problem: JacobianProblem,
    plan: _LanczosPlan,
    multiply: RowOperator,
    space: KrylovSpace,
    traces: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    """Return one estimate of the eigenvalues' mean and mean square per probe, as rows.

    The eigenvalues are those of `multiply`, whose `traces` on `space` are known. Probes of the
    complement of `space` are sampled until the moments converge as `plan` requires.
    """
    backend = problem.backend
    min_count, max_count = plan.probe_count_range
    sample = partial(_sample_deflated_probes, problem.replay, problem.subgraph.end)
    probe_count = plan.probe_block_size
    moments = np.empty((0, 2))
    while True:
        probes = backend.run_program(
            partial(sample, probe_count), _draw_seed(rng), space.basis, space.dimension
        )
        forms = backend.run_program(compute_quadratic_forms, probes, multiply(probes))
        moments = np.r_[moments, (traces + backend.to_host(forms)) / plan.size]
        required_count = np.clip(
            _predict_probe_count(moments, plan.tolerance), min_count, max_count
        )
        missing_count = math.ceil(required_count - len(moments))
        if missing_count <= 0:
            return moments
        if not backend.compiles_programs:  # which would compile each new width
            probe_count = int(np.clip(missing_count, plan.block_size, 2 * plan.probe_block_size))


def _sample_deflated_probes(
    replay: Replay, like: Node, probe_count: int, seed: int, basis: Array, dimension: int
) -> Array:
    generator = replay.backend.create_generator(seed)
    sampler = create_gaussian_sampler(generator, probe_count, replay.backend.xp.float32)
    deflated = create_deflated_sampler(
        lambda size: replay.to_array(sampler(size), like), basis, dimension
    )
    return deflated(basis.shape[1])


def _predict_probe_count(moments: FloatArray, tolerance: float) -> float:
    """Return the probe count at which the mean and the spread of `moments` reach `tolerance`."""
    mean, mean_square = moments.mean(axis=0)
    if not mean > 0:
        return 0.0
    # By the delta method, these vary as the spread times mean^2 does.
    spread_terms = moments[:, 1] - 2 * mean_square / mean * moments[:, 0]
    spread_scale = max(mean_square - mean**2, 0.0) + _MIN_SPREAD * mean**2
    deviation = max(moments[:, 0].std() / mean, spread_terms.std() / spread_scale)
    return float(deviation / tolerance) ** 2


def _compute_floor(quadrature: LanczosQuadrature, order: int, rounding_error: float) -> float:
    """Return the singular value below which `quadrature` does not resolve the distribution.

    `order` is the effective number of Lanczos steps, and `rounding_error` is the relative error of
    the products. Converged outliers raise the floor only through the steps that they use, which
    count as at most half.
    """
    nodes = np.sqrt(quadrature.nodes.clip(0))
    max_unconverged = nodes[~quadrature.is_converged].max(initial=0)
    rounding_floor = nodes[-1] * math.sqrt(RESOLUTION_FACTOR * rounding_error)
    bulk_order = order * max(0.5, 1 - float(quadrature.is_converged.mean()))
    return max(max_unconverged * _FIRST_CELL_WIDTH / bulk_order, rounding_floor)
