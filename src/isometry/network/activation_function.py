"""The record that describes an activation function and its derivative."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from isometry.array_types import FloatArray
from isometry.errors import NotResolved

ArrayFunction = Callable[[FloatArray], FloatArray]
LinearInterval = tuple[float, float, float]  # (low, high, derivative)

# Above this ln variance of the input, a derivative that decays in a tail is treated as 0 there.
SATURATION_LOG_VARIANCE = 72.0


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ActivationFunction:
    """An elementwise function phi, with the points at which its derivative changes behavior.

    |phi'| is smooth and monotonic between consecutive kinks, inflection points, stationary points
    and ends of linear intervals. `isometry.activation` creates instances, and calling one
    evaluates phi.

    Attributes:
        name: The canonical name, such as "leaky_relu(0.2)".
        function: phi, on a float array.
        log_squared_derivative: ln phi'^2, which stays accurate where phi' would underflow.
        is_decreasing: Returns a mask of the points where phi' < 0.
        kinks: The points where phi' or phi'' is discontinuous.
        inflection_points: The smooth extrema of phi'.
        stationary_points: The isolated zeros of phi'.
        linear_intervals: (low, high, derivative) for each interval on which phi' is constant, at
            least to rounding.
        breakpoints: The points at which to split integrals, if phi varies on a scale below 1/2.
        is_odd: Whether phi(-x) = -phi(x).
        quarter_period: A quarter of the period of phi, or inf if phi is not periodic.
        derivative_error: The absolute error of phi', for a custom function.
        resolved_range: The interval on which phi' is known. Outside it, phi' is treated as 0.
        max_unresolved_fraction: The fraction of inputs that may fall outside `resolved_range`.
            0 disables the check.
        is_built_in: Whether `name` identifies the function, so that a file can store it.
        pickle_arguments: The factory and the arguments that recreate the instance on unpickling.

    Example:
        >>> import isometry as iso
        >>> relu = iso.activation("relu")
        >>> relu([-1, 2]), relu.kinks
        (array([0., 2.]), (0.0,))
    """

    name: str
    function: ArrayFunction
    log_squared_derivative: ArrayFunction
    is_decreasing: Callable[[FloatArray], Any] = lambda x: False
    kinks: tuple[float, ...] = ()
    inflection_points: tuple[float, ...] = ()
    stationary_points: tuple[float, ...] = ()
    linear_intervals: tuple[LinearInterval, ...] = ()
    breakpoints: tuple[float, ...] = ()
    is_odd: bool = False
    quarter_period: float = math.inf
    derivative_error: float = 0.0
    resolved_range: tuple[float, float] = (-math.inf, math.inf)
    max_unresolved_fraction: float = 0.0
    is_built_in: bool = True
    pickle_arguments: tuple[Callable[..., ActivationFunction], tuple[Any, ...]] | None = None

    def __call__(self, x: Any) -> FloatArray:
        return self.function(np.asarray(x, float))

    def compute_derivative(self, x: Any) -> FloatArray:
        """Return phi'(`x`).

        Args:
            x: The evaluation points, as anything that converts to a float array.

        Returns:
            The derivatives, with the shape of `x`.
        """
        x = np.asarray(x, float)
        signs = np.where(self.is_decreasing(x), -1.0, 1.0)
        return signs * np.exp(self.log_squared_derivative(x) / 2)

    def validate_resolved(self, x: FloatArray, masses: FloatArray | float) -> None:
        """Check that nearly all of the inputs `x` lie within `resolved_range`.

        Args:
            x: The inputs, with one distribution along the last axis.
            masses: The probability of each input.

        Raises:
            NotResolved: If the mass outside the range exceeds `max_unresolved_fraction`.
        """
        if not self.max_unresolved_fraction:
            return
        low, high = self.resolved_range
        unresolved_fraction = np.sum(masses * ((x < low) | (x > high)), axis=-1).max()
        if unresolved_fraction > self.max_unresolved_fraction:
            raise NotResolved(
                f"the derivative of {self.name} is resolved only on [{low:.4g}, {high:.4g}], and "
                f"{unresolved_fraction:.2%} of its inputs lie outside that interval. Pass a "
                "derivative= that is accurate there, or use a built-in activation."
            )

    @cached_property
    def is_homogeneous(self) -> bool:
        """Whether phi(c x) = c phi(x) for c > 0, so that phi' ignores the scale of its input."""
        ends = {end for low, high, _ in self.linear_intervals for end in (low, high)}
        is_contiguous = len(self.linear_intervals) == len(ends) - 1
        return is_contiguous and ends - {0.0} == {-math.inf, math.inf} and float(self(0.0)) == 0

    def __reduce__(self) -> Any:
        return self.pickle_arguments

    def __repr__(self) -> str:
        return repr(self.name)
