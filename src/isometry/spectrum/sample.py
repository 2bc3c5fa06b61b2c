"""Empirical spectra of finite matrices, simulated or measured on a real model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from isometry.array_types import FloatArray
from isometry.laws.discrete_laws import Empirical
from isometry.spectrum.spectrum import Spectrum

# Values of ln s form one atom if consecutive gaps and their total range are below these bounds.
_MAX_ATOM_GAP = 1e-11
_MAX_ATOM_RANGE = 100 * _MAX_ATOM_GAP


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SampleSpectrum(Spectrum):
    """The singular values of finite matrices, pooled over trials.

    The remaining attributes are those of `Spectrum`.

    Attributes:
        log_singular_values: The empirical law of the pooled ln s.
        singular_values: The empirical law of the pooled s.
        eigenvalues: The empirical law of the pooled s^2.
        trials: The ln s of each trial, in ascending order.
        width: The width of the narrowest layer.
        error: An estimate of the rounding error in each ln s.
        log_mean_error: The standard error of `log_mean` across trials, or NaN for a single trial.
        spread_error: The standard error of `spread` across trials, or NaN for a single trial.
        input_width: The input width of a simulation, or else None.

    Example:
        >>> import isometry as iso
        >>> [len(trial) for trial in iso.simulate(iso.mlp(2), width=8, trials=3).trials]
        [8, 8, 8]
    """

    log_singular_values: Empirical
    singular_values: Empirical
    eigenvalues: Empirical
    trials: tuple[FloatArray, ...]
    width: int
    error: float
    log_mean_error: float
    spread_error: float
    input_width: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MeasuredSpectrum(SampleSpectrum):
    """The singular values of a real model's Jacobian, with one trial per example.

    The remaining attributes are those of `SampleSpectrum`.

    Attributes:
        method: "exact", "product" or "lanczos". Under "lanczos", the values are quantiles of a
            quadrature, and the error bars are 3.5 standard errors of the estimates. Below `floor`,
            the `cdf` of each law is a power-law extrapolation.
        log_floor: The logarithm of `floor`.
        notes: Descriptions of how the model was run.

    Example:
        >>> import torch
        >>> import isometry.torch as isot
        >>> spectrum = isot.measure(lambda x: 2 * x, torch.ones(1, 3))
        >>> spectrum.method, round(spectrum.largest, 4)
        ('exact', 2.0)
    """

    method: str
    log_floor: float
    notes: tuple[str, ...]

    @property
    def floor(self) -> float:
        """The resolution limit: smaller singular values are reported as 0."""
        return math.exp(self.log_floor)

    @property
    def largest(self) -> float:
        """The largest singular value over all examples."""
        return float(self.singular_values.values[-1])

    def _format_fields(self) -> str:
        floor = f", floor={self.floor:.3g}" if self.log_floor > -math.inf else ""
        return f"{super()._format_fields()}, method={self.method!r}{floor}; {'; '.join(self.notes)}"


def summarize_log_values(log_values: FloatArray) -> tuple[float, float]:
    """Return the log_mean and the spread of the singular values exp(`log_values`)."""
    max_log_value = log_values.max()
    if max_log_value == -np.inf:
        return -math.inf, math.nan
    squares = np.exp(2 * (log_values - max_log_value))
    mean = squares.mean()
    return float(2 * max_log_value + np.log(mean)), float(squares.var() / mean**2)


def create_sample_spectrum(
    trials: Sequence[FloatArray], width: int, error: float
) -> SampleSpectrum:
    """Return the pooled spectrum of `trials`, each an ascending array of ln s.

    `width` and `error` become the fields of the same names.
    """
    log_values = np.concatenate(trials)
    _merge_atoms(log_values)
    trials = np.split(log_values, np.cumsum([len(trial) for trial in trials[:-1]], dtype=int))
    log_mean, spread = summarize_log_values(log_values)
    log_mean_error, spread_error = _estimate_standard_errors(trials, log_mean, spread)
    with np.errstate(over="ignore"):
        return SampleSpectrum(
            log_singular_values=Empirical(log_values),
            singular_values=Empirical(np.exp(log_values)),
            eigenvalues=Empirical(np.exp(2 * log_values)),
            log_mean=log_mean,
            spread=spread,
            trials=tuple(trials),
            width=width,
            error=error,
            log_mean_error=log_mean_error,
            spread_error=spread_error,
        )


def _estimate_standard_errors(
    trials: Sequence[FloatArray], log_mean: float, spread: float
) -> tuple[float, float]:
    """Return the standard errors of `log_mean` and `spread`, by the delta method over `trials`."""
    if not (len(trials) > 1 and log_mean > -math.inf):
        return math.nan, math.nan
    normalized_squares = [np.exp(2 * trial - log_mean) for trial in trials]
    means = np.array([squares.mean() for squares in normalized_squares])
    variances = np.array([np.mean((squares - 1) ** 2) for squares in normalized_squares])
    influences = np.array([means, variances - 2 * spread * means])
    log_mean_error, spread_error = influences.std(axis=1, ddof=1) / math.sqrt(len(trials))
    return float(log_mean_error), float(spread_error)


def _merge_atoms(log_values: FloatArray) -> None:
    """Replace each cluster of `log_values` that differ only by rounding by its median, in place."""
    order = np.argsort(log_values)[np.sum(log_values == -np.inf) :]
    if not len(order):
        return
    sorted_values = log_values[order]
    starts_cluster = np.r_[True, np.diff(sorted_values) > _MAX_ATOM_GAP]
    first_indices = np.flatnonzero(starts_cluster)
    last_indices = np.r_[first_indices[1:], len(order)] - 1
    is_atom = sorted_values[last_indices] - sorted_values[first_indices] < _MAX_ATOM_RANGE
    medians = sorted_values[(first_indices + last_indices) // 2]
    clusters = np.cumsum(starts_cluster) - 1
    log_values[order] = np.where(is_atom[clusters], medians[clusters], sorted_values)
