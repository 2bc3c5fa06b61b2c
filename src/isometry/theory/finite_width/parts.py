"""The parts of a coarse network: a few segments of similar layers, with small discrete laws.

The finite-width corrections depend on the order of the layers, but need only a few digits of each.
Every layer's rule expresses that layer as a sequence of the five part types defined here.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from isometry.array_types import FloatArray

# The three-node Gauss rule for a standard normal variable.
NORMAL_NODES = np.array([-(3**0.5), 0.0, 3**0.5])
NORMAL_MASSES = np.array([1, 4, 1]) / 6


@dataclass(frozen=True, eq=False)
class WeightPart:
    """An affine map W x + b.

    Attributes:
        fan_in: The input width.
        fan_out: The output width.
        is_haar: Whether W is orthogonal. Otherwise its entries are independent.
        log_gain: ln sigma_w^2.
        signal_fraction: The fraction of the output's mean square that comes from W x.
        input_mean: The normalized mean of the input.
    """

    fan_in: int
    fan_out: int
    is_haar: bool
    log_gain: float
    signal_fraction: float
    input_mean: float

    @property
    def scaled_log_variance(self) -> float:
        """`fan_out` times the variance of the output's ln mean square. It is 0 for a rotation."""
        isometric_fraction = min(1.0, self.fan_out / self.fan_in) if self.is_haar else 0.0
        return 2 * (1 - self.signal_fraction**2 * isometric_fraction)


@dataclass(frozen=True, eq=False)
class DiagonalPart:
    """An elementwise map, as a discrete joint law of a unit's input, derivative and output.

    Attributes:
        width: The number of units.
        masses: The probability of each node of the law.
        inputs: The standardized input at each node.
        derivatives: The derivative at each node, scaled to a mean square of 1.
        outputs: The output at each node, scaled to a mean square of 1.
        log_gain: ln of the mean square of the derivatives before that scaling.
        input_mean: The normalized mean of the input.
        scaled_log_variance: That of the `WeightPart` that produces the input.
        is_random: Whether the derivatives are sampled. A weight's singular values are fixed.
    """

    width: int
    masses: FloatArray
    inputs: FloatArray
    derivatives: FloatArray
    outputs: FloatArray
    log_gain: float
    input_mean: float = 0.0
    scaled_log_variance: float = 0.0
    is_random: bool = True

    @cached_property
    def squared_derivatives(self) -> FloatArray:
        return self.derivatives**2

    @cached_property
    def nonzero_fraction(self) -> float:
        """The probability that a derivative is not 0."""
        return 1 - float(self.masses[self.squared_derivatives == 0].sum())

    @cached_property
    def spread(self) -> float:
        """The relative variance of the squared derivatives that are not 0."""
        is_nonzero = self.squared_derivatives > 0
        deviations = self.squared_derivatives[is_nonzero] * self.nonzero_fraction - 1
        return float(self.masses[is_nonzero] @ deviations**2) / self.nonzero_fraction


@dataclass(frozen=True, eq=False)
class NormPart:
    """A LayerNorm or an RMSNorm.

    Attributes:
        width: The number of units.
        subtracts_mean: Whether it is a LayerNorm.
        log_gain: ln of the squared factor by which it rescales its input.
        radial_gain: The further factor on its Jacobian along its input, which is 0 if eps is 0.
        input_mean: The normalized mean of the input.
    """

    width: int
    subtracts_mean: bool
    log_gain: float
    radial_gain: float
    input_mean: float


@dataclass(frozen=True, eq=False)
class ResidualPart:
    """A residual block.

    Attributes:
        width: The number of units.
        branch: The parts of the branch.
        log_gain: ln of the squared branch scale.
        relative_rms: The RMS of the stream and of the scaled branch, divided by that of their sum.
        means: The normalized means of the stream and of the branch's output.
    """

    width: int
    branch: tuple[Part, ...]
    log_gain: float
    relative_rms: tuple[float, float]
    means: tuple[float, float]


@dataclass(frozen=True, eq=False)
class RepeatedPart:
    """A segment in which the same `parts` apply `times` times."""

    parts: tuple[Part, ...]
    times: int


type Part = WeightPart | DiagonalPart | NormPart | ResidualPart | RepeatedPart


def build_diagonal_part(
    width: int,
    masses: FloatArray,
    inputs: FloatArray,
    derivatives: FloatArray,
    outputs: FloatArray,
    keep_probability: float = 1.0,
) -> DiagonalPart:
    """Return the normalized part of `width` units, followed by dropout at `keep_probability`.

    `inputs`, `derivatives` and `outputs` are the nodes of a unit's joint law, and `masses` are
    their probabilities.
    """
    inputs = inputs / math.sqrt(masses @ inputs**2)
    if keep_probability < 1:
        zeros = np.zeros_like(NORMAL_NODES)
        inputs = np.r_[inputs, NORMAL_NODES]
        masses = np.r_[keep_probability * masses, (1 - keep_probability) * NORMAL_MASSES]
        derivatives = np.r_[derivatives / keep_probability, zeros]
        outputs = np.r_[outputs / keep_probability, zeros]
    rms = math.sqrt(masses @ derivatives**2)
    outputs = outputs / (np.abs(outputs).max() or 1.0)  # so that the squares cannot overflow
    outputs = outputs / (math.sqrt(masses @ outputs**2) or 1.0)
    return DiagonalPart(width, masses, inputs, derivatives / rms, outputs, 2 * math.log(rms))


def build_scaling_part(
    width: int, input_mean: float, factor: float = 1.0, keep_probability: float = 1.0
) -> DiagonalPart:
    """Return the part that multiplies by `factor`, followed by dropout at `keep_probability`.

    Its input has `width` units and the normalized mean `input_mean`.
    """
    outputs = factor * (input_mean + math.sqrt(1 - input_mean**2) * NORMAL_NODES)
    derivatives = np.full_like(NORMAL_NODES, factor)
    part = build_diagonal_part(
        width, NORMAL_MASSES, NORMAL_NODES, derivatives, outputs, keep_probability
    )
    return replace(part, input_mean=input_mean)


def compute_power[T](compose: Callable[[T, T], T], base: T, exponent: int) -> T:
    """Return `base` to the positive `exponent` under an associative `compose`, by squaring.

    >>> compute_power(str.__add__, "ab", 3)
    'ababab'
    """
    if exponent == 1:
        return base
    even_power = compute_power(compose, compose(base, base), exponent // 2)
    return compose(even_power, base) if exponent % 2 else even_power
