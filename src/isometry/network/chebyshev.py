"""Adaptive piecewise Chebyshev interpolation, which also locates a function's kinks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev

from isometry.array_types import FloatArray
from isometry.errors import NotResolved

DEGREE = 19
# Points of the second kind include the ends, so a kink next to an end is detected too.
NODES = chebyshev.chebpts2(DEGREE + 1)
MIN_SMOOTH_WIDTH = 1e-3  # a narrower piece means that bisection converged on a kink
_VALUES_TO_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(NODES, DEGREE)).T
_MAX_FITTED_PIECES = 4000
_RELATIVE_TOLERANCE = 1e-14


@dataclass(frozen=True)
class PiecewiseChebyshev:
    """A function given by one row of `coefficients` per interval between `breakpoints`.

    It is constant outside the first and last breakpoints.
    """

    breakpoints: FloatArray
    coefficients: FloatArray

    @property
    def widths(self) -> FloatArray:
        return np.diff(self.breakpoints)

    def __call__(self, x: FloatArray) -> FloatArray:
        x = np.clip(x, self.breakpoints[0], self.breakpoints[-1])
        index = np.searchsorted(self.breakpoints[1:-1], x)
        local_x = 2 * (x - self.breakpoints[index]) / self.widths[index] - 1
        return chebyshev.chebval(local_x, self.coefficients.T[:, index], tensor=False)

    def compute_derivative(self) -> PiecewiseChebyshev:
        """Return the derivative, on the same breakpoints."""
        coefficients = chebyshev.chebder(self.coefficients, axis=1) * (2 / self.widths)[:, None]
        return PiecewiseChebyshev(self.breakpoints, coefficients)

    def locate_singularities(self) -> FloatArray:
        """Return the points on which bisection converged, one per run of narrow pieces."""
        widths = self.widths
        narrow_indices = np.flatnonzero(widths < MIN_SMOOTH_WIDTH)
        runs = np.split(narrow_indices, np.flatnonzero(np.diff(narrow_indices) > 1) + 1)
        narrowest_indices = [run[np.argmin(widths[run])] for run in runs if len(run)]
        return self.breakpoints[narrowest_indices] + widths[narrowest_indices] / 2


def fit_piecewise_chebyshev(
    function: Callable[[FloatArray], FloatArray], breakpoints: FloatArray, name: str
) -> PiecewiseChebyshev:
    """Return an interpolant of `function` that is accurate nearly to rounding.

    The intervals between `breakpoints` are bisected until their series converge. `name` identifies
    the function in the `NotResolved` error for a discontinuity or for noise.
    """
    typical_magnitude = np.abs(function(np.linspace(-1, 1, 9))).max()
    lows, highs = breakpoints[:-1], breakpoints[1:]
    accepted_lows, accepted_coefficients = [], []
    fitted_count = 0
    while len(lows):
        fitted_count += len(lows)
        if fitted_count > _MAX_FITTED_PIECES:
            raise NotResolved(
                f"{name} cannot be resolved near x={lows[np.argmin(np.abs(lows))]:.6g}: it is "
                "noisy, oscillates too fast, or is not computed in double precision"
            )
        widths = highs - lows
        values = function(lows[:, None] + widths[:, None] * (1 + NODES) / 2)
        variations = np.ptp(values, axis=1)
        is_discontinuous = (widths < 1e-10) & (variations > 1e-6 * typical_magnitude)
        if is_discontinuous.any():
            x = round(lows[is_discontinuous][0], 9) + 0.0  # the sum turns -0.0 into 0.0
            raise NotResolved(
                f"{name} is discontinuous, or has an infinite derivative, at x={x:.6g}"
            )
        coefficients = values @ _VALUES_TO_COEFFICIENTS
        magnitudes = np.maximum(np.abs(values).max(axis=1), typical_magnitude)
        magnitudes += variations * np.abs(lows) / widths / 10  # allows for the rounding of x
        has_converged = np.abs(coefficients[:, -4:]).max(axis=1) <= _RELATIVE_TOLERANCE * magnitudes
        coefficients[np.abs(coefficients) < 5e-16 * magnitudes[:, None]] = 0.0
        accepted_lows.append(lows[has_converged])
        accepted_coefficients.append(coefficients[has_converged])
        midpoints = (lows + highs)[~has_converged] / 2
        lows = np.r_[lows[~has_converged], midpoints]
        highs = np.r_[midpoints, highs[~has_converged]]
    lows = np.concatenate(accepted_lows)
    order = np.argsort(lows)
    return PiecewiseChebyshev(
        np.r_[lows[order], breakpoints[-1]], np.concatenate(accepted_coefficients)[order]
    )
