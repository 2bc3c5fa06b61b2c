"""The R- and S-transforms of any law, by numerical inversion of its Stieltjes transform."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import ArrayLike

from isometry.array_types import FloatArray
from isometry.errors import InvalidInput, InvalidLaw
from isometry.laws.series import compute_series_log, invert_series
from isometry.validation import validate_points

# Near 0 the inversion cancels, so a Taylor polynomial is used while its terms of order 2 and above
# are at most this fraction of the first two.
_TAYLOR_TERM_COUNT = 5
_MAX_HIGHER_ORDER_FRACTION = 1e-8
# The homotopy parameter of each Newton step: a ramp from 0 to 1, and then iterations at 1.
_HOMOTOPY_SCHEDULE = np.r_[np.sin(np.linspace(0, np.pi / 2, 41)[1:]) ** 3, np.ones(30)]
_DIFFERENCE_STEP = 1e-6  # relative, for the derivative
_MAX_RELATIVE_INCREASE, _MAX_RELATIVE_DECREASE = 8, 0.8  # the damping of a Newton step


class SupportsTransforms(Protocol):
    """The members of `Law` that the transforms use."""

    def stieltjes(self, z: Any) -> Any: ...
    def free_cumulants(self, count: int) -> FloatArray: ...
    def support(self) -> tuple[float, float]: ...
    def ppf(self, q: Any) -> Any: ...


def compute_r_transform(law: SupportsTransforms, g: ArrayLike) -> Any:
    """Return R(`g`) = z - 1 / g, where E 1 / (z - x) = g for x with `law`."""
    median = float(law.ppf(0.5))

    def compute_by_inversion(g: FloatArray) -> FloatArray:
        # The unknown is x = 1 / (z - median).
        x = _invert_function(lambda x: -law.stieltjes(median + 1 / x), g, 1.0, "R-transform", "g")
        return median + 1 / x - 1 / g

    return _evaluate_transform("g", g, compute_by_inversion, law.free_cumulants(_TAYLOR_TERM_COUNT))


def compute_s_transform(law: SupportsTransforms, u: ArrayLike) -> Any:
    """Return S(`u`) = (1 + u) / (u z), where E x / (z - x) = u for x with `law`."""
    low, high = law.support()
    if low < 0 or high == 0:
        raise InvalidLaw(
            "the S-transform requires a law on the half-line [0, inf) with some positive values, "
            f"got the support [{low:g}, {high:g}]"
        )
    cumulants = law.free_cumulants(_TAYLOR_TERM_COUNT)
    mean = cumulants[0] if np.isfinite(cumulants[0]) else law.ppf(0.999)

    def compute_by_inversion(u: FloatArray) -> FloatArray:
        # The unknown is x = 1 / z.
        x = _invert_function(lambda x: -law.stieltjes(1 / x) / x - 1, u, mean, "S-transform", "u")
        return x * (1 + u) / u

    with np.errstate(all="ignore"):  # u S(u) is the inverse function of g R(g)
        taylor_coefficients = invert_series(-compute_series_log(cumulants))[1:]
        return _evaluate_transform("u", u, compute_by_inversion, taylor_coefficients)


def _evaluate_transform(
    parameter_name: str,
    points: ArrayLike,
    compute_by_inversion: Callable[[FloatArray], FloatArray],
    taylor_coefficients: FloatArray,
) -> Any:
    """Return a transform at `points`, which error messages refer to as `parameter_name`.

    It is evaluated from `taylor_coefficients` near 0, and by `compute_by_inversion` elsewhere.
    """
    z = validate_points(points, complex).ravel()
    if not np.isfinite(z).all():
        raise InvalidInput(f"{parameter_name} must be finite, got {points!r:.60}")
    values = np.full(len(z), taylor_coefficients[0], complex)
    is_near_zero = z == 0
    if np.isfinite(taylor_coefficients).all():
        terms = np.abs(z[:, None]) ** np.arange(_TAYLOR_TERM_COUNT) * np.abs(taylor_coefficients)
        leading_order, higher_order = terms[:, :2].sum(axis=1), terms[:, 2:].sum(axis=1)
        is_near_zero |= higher_order <= _MAX_HIGHER_ORDER_FRACTION * leading_order
        values[is_near_zero] = polynomial.polyval(z[is_near_zero], taylor_coefficients)
    if not is_near_zero.all():
        values[~is_near_zero] = compute_by_inversion(z[~is_near_zero])
    return (values if np.iscomplexobj(points) else values.real).reshape(np.shape(points))[()]


def _invert_function(
    function: Callable[[FloatArray], FloatArray],
    target: FloatArray,
    derivative_at_zero: float,
    transform_name: str,
    parameter_name: str,
) -> FloatArray:
    """Return x with `function`(x) = `target`, by homotopy continuation from function(0) = 0.

    `derivative_at_zero` gives the first iterate. `transform_name` and `parameter_name` appear in
    the error for a `target` without a solution.
    """
    x = _HOMOTOPY_SCHEDULE[0] * target / derivative_at_zero
    with np.errstate(all="ignore"):
        for fraction in _HOMOTOPY_SCHEDULE:
            value, perturbed_value = function(np.array([x, x * (1 + _DIFFERENCE_STEP)]))
            step = (fraction * target - value) * _DIFFERENCE_STEP / (perturbed_value - value)
            max_step = np.where(step.real > 0, _MAX_RELATIVE_INCREASE, _MAX_RELATIVE_DECREASE)
            x = x * (1 + step / np.maximum(1, np.abs(step) / max_step))
            if fraction == 1 and (np.abs(step) < 1e-10).all():
                break
        has_failed = ~(np.abs(function(x) - target) <= 1e-9 * np.abs(target) + 1e-14)
    has_failed |= (target.imag == 0) & (np.abs(x.imag) > 1e-8 * np.abs(x))
    if has_failed.any():
        raise InvalidInput(
            f"the {transform_name} of this law is not defined at "
            f"{parameter_name}={np.real_if_close(target[has_failed][0]):g}"
        )
    return x
