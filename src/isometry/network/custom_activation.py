"""Numerical analysis of a user's NumPy callable, which turns it into an `ActivationFunction`.

A piecewise Chebyshev interpolant on [-256, 256] locates the kinks. The derivative is the user's,
or else a complex-step derivative, or else that of the interpolant. Its zeros, its extrema and the
intervals on which it is constant are then located on the interpolation grid.
"""

import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from typing import Any

import numpy as np
from scipy import optimize

from isometry.array_types import FloatArray
from isometry.errors import InvalidNetwork
from isometry.network.activation_function import ActivationFunction, ArrayFunction, LinearInterval
from isometry.network.chebyshev import (
    DEGREE,
    MIN_SMOOTH_WIDTH,
    NODES,
    PiecewiseChebyshev,
    fit_piecewise_chebyshev,
)
from isometry.validation import validate_real

_MAX_INPUT = 256.0  # the callable is evaluated on [-_MAX_INPUT, _MAX_INPUT] only
# Kinks usually lie at round numbers, and a kink at a breakpoint is located exactly.
_ROUND_NUMBERS = np.r_[0.5, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 2.0 ** np.arange(4, 9)]
_INITIAL_BREAKPOINTS = np.r_[0.0, _ROUND_NUMBERS, -_ROUND_NUMBERS]
_FINGERPRINT_POINTS = np.array([-2.3, -0.7, -0.1, 0.4, 1.1, 3.7])
_COMPLEX_STEP = 1e-25
_KINK_MARGIN = 1e-9  # bisection locates a kink only to about 1e-11
# Errors of a derivative, relative to its typical magnitude.
_INTERPOLANT_DERIVATIVE_ERROR = 2e-12
_CANCELLATION_ERROR = 3e-16
# The fractions of inputs that may fall where the derivative is unknown, and where it has decayed
# below its error.
_MAX_UNKNOWN_FRACTION = 1e-7
_MAX_DECAYED_FRACTION = 1e-2


class _IdentityKey:
    """A cache key that compares `value` by identity, since a callable need not be hashable."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and self.value is other.value


def create_custom_activation(
    function: ArrayFunction, derivative: ArrayFunction | None, kinks: tuple[float, ...] | None
) -> ActivationFunction:
    """Return the cached analysis of `function`, using `derivative` and `kinks` if not None."""
    name = getattr(function, "__name__", type(function).__name__)
    name = "the custom activation" if name == "<lambda>" else f"{name}()"
    kinks = tuple(
        validate_real("each of kinks", kink, -_MAX_INPUT, _MAX_INPUT, InvalidNetwork)
        for kink in kinks or ()
    )
    # Some values are part of the cache key, since a callable may read state that has changed.
    fingerprint = _add_output_checks(function, name)(_FINGERPRINT_POINTS).tobytes()
    return _analyze_function(
        _IdentityKey(function), _IdentityKey(derivative), kinks, name, fingerprint
    )


def _add_output_checks(function: ArrayFunction, name: str) -> ArrayFunction:
    """Return a wrapper that raises `InvalidNetwork` unless `function` returns finite reals.

    `name` identifies the function in the error message.
    """

    def call_with_checks(x: FloatArray) -> FloatArray:
        inputs = np.array(x, float).ravel()
        try:
            with np.errstate(all="ignore"):
                values = np.asarray(function(inputs.copy()))
        except Exception as error:
            raise InvalidNetwork(f"{name} failed on a NumPy array: {error}") from error
        if values.shape != inputs.shape or values.dtype.kind not in "biuf":
            raise InvalidNetwork(
                f"{name} must return one real number per input, got {values.dtype} of shape "
                f"{values.shape} for an input of shape {inputs.shape}"
            )
        is_invalid = ~np.isfinite(values)
        if is_invalid.any():
            index = np.flatnonzero(is_invalid)[np.argmin(np.abs(inputs[is_invalid]))]
            value_text = str(values[index]).replace("nan", "NaN")
            raise InvalidNetwork(f"{name} returned {value_text} at x={inputs[index]:.6g}")
        return values.astype(float).reshape(np.shape(x))

    return call_with_checks


@dataclass(frozen=True)
class _ExtendedFunction:
    """A callable and its derivative, extended linearly to the whole real line."""

    function: ArrayFunction
    derivative: ArrayFunction
    singularities: FloatArray  # the kinks that were located by bisection
    linear_intervals: list[LinearInterval]  # sorted, and including both tails
    is_zero_at_origin: bool

    def compute_value(self, x: FloatArray) -> FloatArray:
        clipped = np.clip(x, -_MAX_INPUT, _MAX_INPUT)
        tail_derivatives = np.where(
            x < 0, self.linear_intervals[0][2], self.linear_intervals[-1][2]
        )
        values = self.function(clipped) + (x - clipped) * tail_derivatives
        # The user's formula may lose its digits to cancellation near 0. The midpoint rule does not.
        if self.is_zero_at_origin and (is_near_origin := np.abs(x) < 1e-5).any():
            values = np.where(is_near_origin, x * self.derivative(clipped / 2), values)
        return values

    def compute_derivative(self, x: FloatArray) -> FloatArray:
        points = np.clip(x, -_MAX_INPUT, _MAX_INPUT)
        for kink in self.singularities:
            offset_points = kink + np.copysign(_KINK_MARGIN, x - kink)
            points = np.where(np.abs(x - kink) < _KINK_MARGIN, offset_points, points)
        derivatives = self.derivative(points)
        for low, high, constant in self.linear_intervals:
            derivatives = np.where((x > low) & (x < high), constant, derivatives)
        return derivatives

    def compute_log_squared_derivative(self, x: FloatArray) -> FloatArray:
        with np.errstate(divide="ignore"):
            return 2 * np.log(np.abs(self.compute_derivative(x)))


@lru_cache(maxsize=64)
def _analyze_function(
    function_key: _IdentityKey,
    derivative_key: _IdentityKey,
    declared_kinks: tuple[float, ...],
    name: str,
    _fingerprint: bytes,
) -> ActivationFunction:
    function = _add_output_checks(function_key.value, name)
    breakpoints = np.unique(np.r_[_INITIAL_BREAKPOINTS, declared_kinks])
    singularities = fit_piecewise_chebyshev(function, breakpoints, name).locate_singularities()
    fit = fit_piecewise_chebyshev(function, np.unique(np.r_[breakpoints, singularities]), name)
    fit_derivative = fit.compute_derivative()
    is_smooth_piece = fit.widths > MIN_SMOOTH_WIDTH
    starts = fit.breakpoints[:-1][is_smooth_piece]
    grid = starts[:, None] + fit.widths[is_smooth_piece, None] * (1 + 0.999 * NODES) / 2

    magnitude = float(np.abs(fit_derivative(grid[np.abs(grid) < 8])).max())  # of the derivative
    if not magnitude:
        raise InvalidNetwork(f"{name} is constant, so the Jacobian is zero")
    derivative, derivative_error = _choose_derivative(
        function_key.value, derivative_key.value, fit_derivative, grid, name, magnitude
    )
    kinks = _find_kinks(fit_derivative, np.r_[declared_kinks, singularities], magnitude)

    tolerance = max(100 * derivative_error, 1e-13 * magnitude)
    zero_threshold = 1e3 * derivative_error or 1e-250
    intervals = list(
        _find_linear_intervals(derivative, grid.ravel(), kinks, tolerance, zero_threshold)
    )
    unknown_tails = _find_unknown_tails(intervals)
    decayed_intervals = _find_decayed_intervals(intervals, kinks)
    intervals = sorted(intervals + unknown_tails)
    max_unresolved_fraction = 0.0
    if unknown_tails:
        max_unresolved_fraction = _MAX_UNKNOWN_FRACTION
    elif decayed_intervals:
        max_unresolved_fraction = _MAX_DECAYED_FRACTION

    stationary_points, inflection_points = _find_stationary_and_inflection_points(
        derivative, fit_derivative.compute_derivative(), grid.ravel(), kinks, intervals, tolerance
    )
    is_zero_at_origin = abs(function(np.zeros(1))[0]) < 1e-15 * magnitude
    extended = _ExtendedFunction(function, derivative, singularities, intervals, is_zero_at_origin)
    return ActivationFunction(
        name=name,
        function=extended.compute_value,
        log_squared_derivative=extended.compute_log_squared_derivative,
        is_decreasing=lambda x: extended.compute_derivative(x) < 0,
        kinks=tuple(kink for kink in kinks if kink not in stationary_points),
        inflection_points=inflection_points,
        stationary_points=stationary_points,
        linear_intervals=tuple(intervals),
        breakpoints=tuple(starts),
        derivative_error=derivative_error,
        resolved_range=_compute_resolved_range(decayed_intervals + unknown_tails),
        max_unresolved_fraction=max_unresolved_fraction,
        is_built_in=False,
        pickle_arguments=(
            create_custom_activation,
            (function_key.value, derivative_key.value, declared_kinks),
        ),
    )


def _choose_derivative(
    function: ArrayFunction,
    declared_derivative: ArrayFunction | None,
    fit_derivative: PiecewiseChebyshev,
    grid: FloatArray,
    name: str,
    magnitude: float,
) -> tuple[ArrayFunction, float]:
    """Return the most accurate derivative of `function`, and its absolute error.

    The candidates are `declared_derivative`, the complex-step derivative and `fit_derivative`, in
    that order. The result must agree with `fit_derivative` on `grid`. Tolerances are relative to
    `magnitude`, the scale of the derivative, and `name` identifies `function` in error messages.
    """

    def compute_complex_step(x: FloatArray) -> FloatArray:
        with warnings.catch_warnings(action="ignore"):
            return np.imag(function(x + 1j * _COMPLEX_STEP)) / _COMPLEX_STEP

    label = f"the derivative of {name}"
    derivative = _add_output_checks(declared_derivative or compute_complex_step, label)
    fallback = fit_derivative, _INTERPOLANT_DERIVATIVE_ERROR * magnitude
    try:
        actual = derivative(grid)
    except InvalidNetwork:
        if declared_derivative is not None:
            raise
        return fallback  # `function` rejects complex input
    expected = fit_derivative(grid)
    errors = np.abs(actual - expected) / (magnitude + np.abs(expected))
    if declared_derivative is None and errors.max() > 1e-8:  # `function` is not analytic
        return fallback
    if errors.max() > 1e-6:
        x = grid.flat[errors.argmax()]
        raise InvalidNetwork(
            f"{label} returned {derivative(x):.6g} at x={x:.6g}, "
            f"but the numerical derivative there is {fit_derivative(x):.6g}"
        )
    if any(_has_cancellation(piece, magnitude) for piece in np.abs(actual)):
        return derivative, _CANCELLATION_ERROR * magnitude
    return derivative, 0.0


def _has_cancellation(values: FloatArray, magnitude: float) -> bool:
    """Return whether `values` on one piece, far below `magnitude`, have only absolute accuracy.

    Values with relative accuracy have a smooth logarithm, and reach 0 only by underflow.
    """
    if not (1e-200 < values.max() < 1e-5 * magnitude and values.min() < 1e-9 * magnitude):
        return False
    if (values == 0).any() and values[values > 0].min() > 1e-200:
        return True
    if values.min() <= 1e-280:
        return False
    coefficients = np.polynomial.chebyshev.chebfit(NODES, np.log(values), DEGREE)
    return bool(np.abs(coefficients[-3:]).max() > 1e-10)


def _find_kinks(
    fit_derivative: PiecewiseChebyshev, known_kinks: FloatArray, magnitude: float
) -> list[float]:
    """Return `known_kinks` and the breakpoints at which `fit_derivative` or its derivative jumps.

    The jump thresholds are relative to `magnitude`, the scale of the derivative.
    """
    points = fit_derivative.breakpoints[1:-1]
    left, right = np.nextafter(points, -inf), np.nextafter(points, inf)
    second_derivative = fit_derivative.compute_derivative()
    has_jump = np.abs(fit_derivative(right) - fit_derivative(left)) > 1e-7 * magnitude
    has_jump |= np.abs(second_derivative(right) - second_derivative(left)) > 1e-4 * magnitude
    widths = fit_derivative.widths
    joins_smooth_pieces = np.minimum(widths[1:], widths[:-1]) > MIN_SMOOTH_WIDTH
    return sorted({*points[has_jump & joins_smooth_pieces].tolist(), *known_kinks.tolist()})


def _split_grid(grid: FloatArray, knots: list[float]) -> Iterator[tuple[float, float, FloatArray]]:
    """Yield (low, high, points) for each interval between `knots` that contains `grid` points."""
    for low, high in itertools.pairwise(sorted({-inf, *knots, inf})):
        if len(points := grid[(grid > low) & (grid < high)]):
            yield low, high, points


def _round_derivative(value: float, tolerance: float) -> float:
    return float(f"{value:.11g}") if abs(value) > tolerance else 0.0


def _find_linear_intervals(
    derivative: ArrayFunction,
    grid: FloatArray,
    kinks: list[float],
    tolerance: float,
    zero_threshold: float,
) -> Iterator[LinearInterval]:
    """Yield the pieces between `kinks`, and the tails, on which `derivative` is constant.

    It is evaluated on `grid`, and may vary by `tolerance`, or by `zero_threshold` in a tail whose
    derivative is 0.
    """

    def find_tail(points: FloatArray, values: FloatArray) -> tuple[float, float] | None:
        """Return the inner end and the derivative of a linear tail that starts at `points[0]`.

        `values` holds the derivative at `points`. The result is None if there is no such tail.
        """
        constant = _round_derivative(values[0], tolerance)
        max_deviation = tolerance + abs(constant - values[0]) if constant else zero_threshold
        count = int(np.argmax(np.abs(values - constant) > max_deviation))
        if count <= 1:
            return None
        end = optimize.brentq(
            lambda x: abs(derivative(x) - constant) - max_deviation,
            points[count - 1],
            points[count],
            xtol=1e-6,
        )
        return end, constant

    for low, high, points in _split_grid(grid, kinks):
        values = derivative(points)
        if np.ptp(values) <= tolerance:
            yield low, high, _round_derivative(float(np.median(values)), tolerance)
            continue
        if math.isinf(low) and (tail := find_tail(points, values)):
            end, constant = tail
            yield low, end, constant
        if math.isinf(high) and (tail := find_tail(points[::-1], values[::-1])):
            start, constant = tail
            yield start, high, constant


def _find_unknown_tails(intervals: list[LinearInterval]) -> list[LinearInterval]:
    """Return the tails beyond `_MAX_INPUT` that `intervals` do not cover, with derivative 0."""
    tails = []
    if not intervals or intervals[0][0] > -inf:
        tails.append((-inf, -_MAX_INPUT, 0.0))
    if not intervals or intervals[-1][1] < inf:
        tails.append((_MAX_INPUT, inf, 0.0))
    return tails


def _find_decayed_intervals(
    intervals: list[LinearInterval], kinks: list[float]
) -> list[LinearInterval]:
    """Return the `intervals` whose derivative is 0 only to rounding: they do not end at `kinks`."""
    exact_ends = {-inf, inf, *kinks}
    return [
        (low, high, constant)
        for low, high, constant in intervals
        if not constant and not {low, high} <= exact_ends
    ]


def _compute_resolved_range(unresolved: list[LinearInterval]) -> tuple[float, float]:
    return (
        max((high for low, high, _ in unresolved if low == -inf), default=-inf),
        min((low for low, high, _ in unresolved if high == inf), default=inf),
    )


def _find_stationary_and_inflection_points(
    derivative: ArrayFunction,
    second_derivative: PiecewiseChebyshev,
    grid: FloatArray,
    kinks: list[float],
    linear_intervals: list[LinearInterval],
    tolerance: float,
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the zeros of `derivative`, and its other extrema, outside `linear_intervals`.

    The search evaluates `grid` between `kinks`, and ignores changes below `tolerance`. Extrema are
    refined as roots of `second_derivative`.
    """
    offsets = np.array([-1e-8, 1e-8])
    zeros = [kink for kink in kinks if np.abs(derivative(kink + offsets)).max() < 1e-6]
    extrema: list[float] = []
    interval_ends = [end for low, high, _ in linear_intervals for end in (low, high)]
    for low, high, x in _split_grid(grid, kinks + interval_ends):
        if any(start <= low and high <= end for start, end, _ in linear_intervals):
            continue
        values = derivative(x)
        for index in np.flatnonzero(np.sign(values[1:]) * np.sign(values[:-1]) < 0):
            zeros.append(optimize.brentq(derivative, x[index], x[index + 1], xtol=1e-300))
        changes = np.diff(values)
        for first, second in itertools.pairwise(np.flatnonzero(np.abs(changes) > tolerance)):
            left, right = x[first], x[second + 1]
            is_reversal = changes[first] * changes[second] < 0
            if is_reversal and second_derivative(left) * second_derivative(right) < 0:
                point = optimize.brentq(second_derivative, left, right, xtol=1e-15)
                point = 0.0 if abs(point) < 1e-7 else point
                if abs(derivative(np.array(point))) < tolerance:
                    zeros.append(point)
                else:
                    extrema.append(point)
    return tuple(zeros), tuple(extrema)
