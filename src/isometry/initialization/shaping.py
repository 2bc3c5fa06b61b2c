"""Shifts and scales for an activation that make a deep stack of it only mildly nonlinear.

The conditions are those of Deep Kernel Shaping (Martens et al., 2021) and, for ReLU and leaky ReLU,
of Tailored Activation Transformations (Zhang, Botev and Martens, 2022).
"""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import optimize

from isometry.errors import NoCriticalPoint
from isometry.initialization.config import DEFAULT_CONFIG, InitConfig
from isometry.laws.quadrature import compute_panel_rule
from isometry.network.activation_function import ActivationFunction

# The root finder starts from each pair of these in turn, since the conditions are not convex. A
# starting scale is in units of the square root of one layer's excess correlation derivative.
_STARTING_SHIFTS = (0.5, -0.5, 0.0, 1.0, -1.0, 2.0, -2.0)
_STARTING_SCALES = (2.0, 6.0)
_MAX_RESIDUAL = 1e-6
_MAX_LOG_SCALE = 5.0  # prevents an overflow when the root finder diverges
_MAX_Z_SCORE = 9  # a standard normal has a mass of 2e-19 beyond this bound


@dataclass(frozen=True)
class ActivationShape:
    """The constants of the shaped activation gain * (phi(scale * x + shift) + offset + leak * x).

    Pickles and state dicts store these fields, so their names and order must not change.
    """

    gain: float
    scale: float = 1.0
    shift: float = 0.0
    offset: float = 0.0
    leak: float = 0.0


@lru_cache(maxsize=64)
def compute_activation_shape(
    phi: ActivationFunction, depth: int, config: InitConfig = DEFAULT_CONFIG
) -> ActivationShape:
    """Return the shape for a stack of `depth` layers with the activation `phi`.

    `config` sets the target: `shaped_output_correlation` for a homogeneous `phi`, and otherwise
    `shaped_correlation_derivative`.

    Raises:
        NoCriticalPoint: If no shape satisfies the conditions.
    """
    if phi.is_homogeneous:
        return _solve_tailored_relu(phi, depth, config.shaped_output_correlation)
    return _solve_kernel_shaping(phi, depth, config.shaped_correlation_derivative)


def _solve_tailored_relu(
    phi: ActivationFunction, depth: int, output_correlation: float
) -> ActivationShape:
    """Return the shape that makes the homogeneous `phi` a tailored leaky ReLU.

    A stack of `depth` layers maps orthogonal inputs to `output_correlation`. If a plain ReLU stack
    stays below that value, the negative slope is 0.
    """

    def compute_residual(negative_slope: float) -> float:
        nonlinearity = (1 - negative_slope) ** 2 / (math.pi * (1 + negative_slope**2))
        cosine = 0.0
        for _ in range(depth):
            cosine += nonlinearity * (math.sqrt(1 - cosine * cosine) - cosine * math.acos(cosine))
        return cosine - output_correlation

    negative_slope = 0.0
    if compute_residual(0.0) > 0:
        negative_slope = optimize.brentq(compute_residual, 0.0, 1.0)
    left_derivative = -float(phi(-1.0))
    right_derivative = float(phi(1.0))
    leak = (negative_slope * right_derivative - left_derivative) / (1 - negative_slope)
    gain = math.sqrt(2 / (1 + negative_slope**2)) / (right_derivative + leak)
    return ActivationShape(gain, leak=leak)


def _solve_kernel_shaping(
    phi: ActivationFunction, depth: int, total_derivative: float
) -> ActivationShape:
    """Return the shape that gives `phi` mean 0 and mean square 1, under two derivative conditions.

    At 1, the variance map must have derivative 1, and the correlation map of `depth` layers must
    have derivative `total_derivative`.
    """
    excess_derivative = total_derivative ** (1 / depth) - 1

    def compute_moments(log_scale: float, shift: float) -> tuple[float, float, list[float]]:
        """Return the output's mean and variance, and the residuals of the derivative conditions.

        The input of `phi` is Gaussian, with mean `shift` and standard deviation `exp(log_scale)`.
        """
        scale = math.exp(min(log_scale, _MAX_LOG_SCALE))
        grid = np.linspace(-_MAX_Z_SCORE, _MAX_Z_SCORE, 2 * _MAX_Z_SCORE + 1)
        kinks = (np.array(phi.kinks) - shift) / scale
        breakpoints = np.unique(np.r_[grid, kinks].clip(-_MAX_Z_SCORE, _MAX_Z_SCORE))
        z_scores, weights = compute_panel_rule(breakpoints)
        masses = weights * np.exp(-z_scores * z_scores / 2) / math.sqrt(2 * math.pi)
        inputs = scale * z_scores + shift
        values = phi(inputs)
        derivatives = scale * phi.compute_derivative(inputs)
        mean = masses @ values
        variance = masses @ (values - mean) ** 2 + 1e-300  # a constant output must not divide by 0
        variance_derivative = masses @ ((values - mean) * derivatives * z_scores) / variance
        correlation_derivative = masses @ derivatives**2 / variance
        residuals = [variance_derivative - 1, correlation_derivative - (1 + excess_derivative)]
        return mean, variance, [residual / excess_derivative for residual in residuals]

    for starting_shift, starting_scale in itertools.product(_STARTING_SHIFTS, _STARTING_SCALES):
        start = [math.log(starting_scale * math.sqrt(excess_derivative)), starting_shift]
        solution = optimize.root(lambda unknowns: compute_moments(*unknowns)[2], start)
        if np.abs(solution.fun).max() < _MAX_RESIDUAL:
            log_scale, shift = solution.x
            mean, variance, _ = compute_moments(log_scale, shift)
            return ActivationShape(
                gain=1 / math.sqrt(variance),
                scale=math.exp(log_scale),
                shift=float(shift),
                offset=-float(mean),
            )
    raise NoCriticalPoint(
        f"method='shaped' found no shift and scale for {phi.name} at a depth of {depth}. "
        "Use method='auto'."
    )
