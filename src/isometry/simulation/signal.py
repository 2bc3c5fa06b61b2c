"""A simulated signal of any magnitude, and the nonlinear maps of it: norms and activations.

The signal's scale is stored as a logarithm, so it may vanish or explode without limit. Each map
returns its output and its Jacobian.
"""

import math
from dataclasses import dataclass

import numpy as np

from isometry.array_types import FloatArray
from isometry.errors import NotResolved
from isometry.network.activation_function import SATURATION_LOG_VARIANCE, ActivationFunction
from isometry.network.layers import BatchNorm, Norm, RMSNorm
from isometry.simulation.factors import DiagonalFactor, Eigenvector, LowRankFactor

# Beyond this |ln RMS| of its input, every activation is a power law to rounding.
_MAX_EVALUATED_LOG_RMS = 100.0
_MIN_LOG_DERIVATIVE = -1e9  # in a saturated layer, a smaller ln |phi'| is treated as -inf


@dataclass(frozen=True)
class ScaledSignal:
    """The array exp(`log_rms`) * `unit`, where `unit` has a root mean square of 1 (or is 0).

    Its axes are (positions, units). A position is a token, a pixel or an example.
    """

    unit: FloatArray
    log_rms: float

    @staticmethod
    def from_values(values: FloatArray, log_scale: float = 0.0) -> ScaledSignal:
        """Return the signal exp(`log_scale`) * `values`."""
        entries = values.ravel()
        rms = math.sqrt(entries.dot(entries) / len(entries))
        if not rms:
            return ScaledSignal(values, -math.inf)
        return ScaledSignal(values / rms, log_scale + math.log(rms))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.unit.shape

    def to_values(self) -> FloatArray:
        """Return the signal as a plain array. It must be within the range of floats."""
        return self.unit * math.exp(self.log_rms)

    def __add__(self, other: ScaledSignal) -> ScaledSignal:
        larger, smaller = (self, other) if self.log_rms > other.log_rms else (other, self)
        if smaller.log_rms == -math.inf:
            return larger
        ratio = math.exp(smaller.log_rms - larger.log_rms)
        return ScaledSignal.from_values(larger.unit + smaller.unit * ratio, larger.log_rms)


def evaluate_norm(
    layer: Norm | BatchNorm, signal: ScaledSignal
) -> tuple[ScaledSignal, LowRankFactor]:
    """Return the output and the Jacobian of the normalization `layer` at `signal`.

    In each group of entries, the Jacobian is I / sqrt(variance + eps). The exceptions are a factor
    of 0 along the all-ones vector, if the mean is subtracted, and a factor of
    eps / (variance + eps) along the centered signal.
    """
    axis = 0 if isinstance(layer, BatchNorm) else 1
    values = signal.unit
    group_size = values.shape[axis]
    eigenvectors = []
    if not isinstance(layer, RMSNorm):
        values = values - values.sum(axis, keepdims=True) / group_size
        eigenvectors.append(Eigenvector(np.ones(values.shape), -math.inf))
    groups = values.swapaxes(axis, 1)
    squared_norms = np.expand_dims(np.vecdot(groups, groups), axis)
    rms = np.sqrt(squared_norms / group_size)
    is_nonzero = rms > 0
    if not (layer.eps or (is_nonzero.all() and signal.log_rms > -math.inf)):
        raise NotResolved("a normalization with eps=0 received a signal that is exactly 0")
    rms = np.where(is_nonzero, rms, 1.0)
    log_rms = np.where(is_nonzero, signal.log_rms + np.log(rms), -np.inf)
    log_eps = math.log(layer.eps) if layer.eps else -math.inf
    log_gains = np.logaddexp(2 * log_rms, log_eps) / -2
    directions = values / rms
    eigenvectors.append(Eigenvector(directions, log_eps + 2 * log_gains))

    output_log_rms = log_rms + log_gains
    log_scale = max(float(output_log_rms.max()), -1e300)  # finite, even for a zero signal
    output = ScaledSignal.from_values(directions * np.exp(output_log_rms - log_scale), log_scale)
    return output, LowRankFactor(log_gains, eigenvectors, axis)


def evaluate_activation(
    activation: ActivationFunction, signal: ScaledSignal
) -> tuple[ScaledSignal, DiagonalFactor]:
    """Return the output and the Jacobian of `activation` at `signal`.

    At extreme scales, both are extrapolated.
    """
    log_rms = min(max(signal.log_rms, -_MAX_EVALUATED_LOG_RMS), _MAX_EVALUATED_LOG_RMS)
    x = signal.unit * math.exp(log_rms)
    activation.validate_resolved(x.ravel(), 1 / x.size)
    signs = np.where(activation.is_decreasing(x), -1.0, 1.0)
    log_derivatives = activation.log_squared_derivative(x) / 2
    output = ScaledSignal.from_values(activation.function(x))
    scales_with_input = abs(output.log_rms - log_rms) < _MAX_EVALUATED_LOG_RMS / 2
    if scales_with_input:
        output = ScaledSignal(output.unit, output.log_rms + signal.log_rms - log_rms)
        if 2 * signal.log_rms > SATURATION_LOG_VARIANCE:
            log_derivatives[log_derivatives < _MIN_LOG_DERIVATIVE] = -np.inf
    elif signal.log_rms > _MAX_EVALUATED_LOG_RMS and activation.quarter_period == math.inf:
        raise NotResolved(
            f"the input RMS of a {activation.name} layer reached exp({signal.log_rms:.4g}): "
            "every unit is saturated"
        )
    return output, DiagonalFactor(log_derivatives, signs)
