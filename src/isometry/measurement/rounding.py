"""The limits of each floating-point precision, and a test of a Jacobian's rounding error."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from isometry.array_types import Array, FloatArray
from isometry.graph.primitives import Node
from isometry.graph.replay import Replay
from isometry.linalg.lanczos import RowOperator
from isometry.measurement.probe_estimator import (
    compute_rms_gain,
    create_rademacher_sampler,
    estimate_with_probes,
)
from isometry.measurement.problem import JacobianProblem

ERROR_BAR_FACTOR = 3.5  # the number of standard errors in a reported error
RESOLUTION_FACTOR = 10  # a singular value below this many rounding errors is reported as zero
MAX_PRODUCT_ERROR = 1e-3  # relative, between a product in float32 and in float64
_MAX_MIXED_ERROR = 2e-5  # below this, the difference from mixed precision is used as the error


@dataclass(frozen=True)
class PrecisionLimits:
    """The numerical limits of one floating-point precision.

    Attributes:
        rounding_error: The error in each singular value, relative to the largest.
        max_relative_error: The relative error that is accepted in the smallest singular value.
        min_matrix_scale: If the largest entry of a matrix is smaller, others may have underflowed.
        lanczos_scale_range: The RMS singular values whose squares stay in range.
    """

    rounding_error: float
    max_relative_error: float
    min_matrix_scale: float
    lanczos_scale_range: tuple[float, float]


FLOAT32_LIMITS = PrecisionLimits(5e-7, 1e-3, 1e-25, (1e-15, 1e15))
FLOAT64_LIMITS = PrecisionLimits(2e-15, 1e-8, 1e-250, (1e-150, 1e150))


class ProductCheck(NamedTuple):
    """The result of `check_products`.

    Attributes:
        rms_gain: An estimate of the Frobenius norm of the Jacobian over the root of its row count.
        error: The relative error of a product against float64, or 0 if that is unavailable.
    """

    rms_gain: float
    error: float


def get_limits(problem: JacobianProblem) -> PrecisionLimits:
    """Return the limits of the precision that `problem` has run in so far."""
    return FLOAT64_LIMITS if problem.is_float64 else FLOAT32_LIMITS


def check_products(problem: JacobianProblem, vjp: RowOperator, probe_count: int) -> ProductCheck:
    """Return the gain and the error of `vjp`, the VJP of `problem`, on `probe_count` probes.

    A saturated derivative such as 1 - tanh^2 loses far more than its last digit to cancellation.
    The comparison with a float64 pass, which widens every weight, runs only if a mixed-precision
    pass shows a difference.
    """
    backend = problem.backend
    end = problem.subgraph.end
    # The probes may be as large as logits, so they are sampled again for each pass.
    sample_probes = partial(_sample_signs, problem.replay, end, probe_count)
    actual = vjp(backend.run_program(sample_probes))
    gain = backend.run_program(_compute_product_rms, actual)
    rms_gain = float(backend.to_host(gain)) * math.sqrt(problem.subgraph.start.size / end.size)
    if not problem.can_raise_precision:
        return ProductCheck(rms_gain, 0.0)

    def compute_errors(is_mixed: bool) -> tuple[FloatArray, FloatArray]:
        """Return each probe's relative error along its product, and its squared relative error."""
        reference = replace(problem, precision="float64", is_mixed=is_mixed)
        expected = reference.jacobian.vjp(backend.run_program(sample_probes))
        compare = partial(_compare_products, Replay(problem.subgraph.graph, "float64"), end)
        with backend.use_precision("float64"):
            sums = backend.to_host(backend.run_program(compare, actual, expected))
        with np.errstate(all="ignore"):
            return sums[1] / sums[0].clip(1e-300), sums[2] / sums[0].clip(1e-300)

    has_one_device = backend.computes_on_host("float32") == backend.computes_on_host("float64")
    if has_one_device and rms_gain > FLOAT32_LIMITS.min_matrix_scale:
        _, squared_errors = compute_errors(is_mixed=True)
        if squared_errors.max() < _MAX_MIXED_ERROR**2:
            return ProductCheck(rms_gain, math.sqrt(squared_errors.max()))
    parallel_errors, squared_errors = compute_errors(is_mixed=False)
    # An error in a random direction, as from a ReLU that rounding flips, is of second order.
    errors = ERROR_BAR_FACTOR * np.abs(parallel_errors) + squared_errors
    return ProductCheck(rms_gain, float(errors.max()))


def _sample_signs(replay: Replay, node: Node, probe_count: int) -> Array:
    backend = replay.backend
    generator = backend.create_generator(0)
    sampler = create_rademacher_sampler(generator, probe_count, backend.xp.float32)
    return estimate_with_probes(partial(replay.to_array, like=node), sampler, node.size)


def _compute_product_rms(products: Array) -> Array:
    return compute_rms_gain(lambda rows: rows, products)


def _compare_products(replay: Replay, like: Node, actual: Array, expected: Array) -> list[Array]:
    """Return e . e, e . d and d . d for each row e of `expected`, where d is `actual` - e."""
    expected = replay.to_array(expected, like)
    difference = replay.to_array(actual, like) - expected
    pairs = (expected, expected), (expected, difference), (difference, difference)
    return [replay.backend.xp.sum(left * right, axis=1) for left, right in pairs]
