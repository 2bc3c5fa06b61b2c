"""The laws of a Lanczos estimate, whose singular values below a floor f are not resolved.

A quantile below f raises `NotResolved`. The CDF is extrapolated there as F(s) = a + b (s / f)^p,
which is the form of a product of random matrices at its hard edge, with an atom a at zero if the
product is rank deficient. The three parameters are fitted to F(f), F(2f) and F(4f).
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from isometry.array_types import FloatArray
from isometry.laws.discrete_laws import CensoredEmpirical, Empirical
from isometry.spectrum.sample import SampleSpectrum


@dataclass(frozen=True)
class _PowerLawTail:
    """The CDF `zero_mass + continuous_mass * (s / floor) ** exponent`, up to the floor."""

    log_floor: float
    zero_mass: float
    continuous_mass: float
    exponent: float

    def compute_log_cdf(self, log_values: FloatArray) -> FloatArray:
        """Return the CDF of ln s at `log_values`, or 1 from the floor upward."""
        log_ratios = np.minimum(log_values - self.log_floor, 0)
        cdf = self.zero_mass + self.continuous_mass * np.exp(self.exponent * log_ratios)
        return np.where(log_ratios < 0, cdf, 1.0)

    def compute_power_cdf(self, power: int, values: FloatArray) -> FloatArray:
        """Return the CDF of s^`power` at `values`, or 1 from the floor upward."""
        with np.errstate(divide="ignore"):
            return self.compute_log_cdf(np.log(values.clip(0)) / power)


def censor_laws(sample: SampleSpectrum, log_floor: float) -> SampleSpectrum:
    """Return `sample`, whose ln s below `log_floor` are -inf, with left-censored laws."""
    censored_mass = float(np.mean(sample.log_singular_values.values == -np.inf))
    tail = _fit_tail(sample.log_singular_values, log_floor, censored_mass)
    return replace(
        sample,
        log_singular_values=CensoredEmpirical(
            sample.log_singular_values.values, censored_mass, tail.compute_log_cdf
        ),
        singular_values=CensoredEmpirical(
            sample.singular_values.values, censored_mass, partial(tail.compute_power_cdf, 1)
        ),
        eigenvalues=CensoredEmpirical(
            sample.eigenvalues.values, censored_mass, partial(tail.compute_power_cdf, 2)
        ),
    )


def _fit_tail(log_law: Empirical, log_floor: float, censored_mass: float) -> _PowerLawTail:
    """Return the tail of mass `censored_mass` that continues `log_law` below `log_floor`."""
    cdf = log_law.cdf(log_floor + np.log([2, 4]))
    first_octave_mass, second_octave_mass = np.diff(cdf, prepend=censored_mass)
    if not (first_octave_mass > 0 and censored_mass > 0):  # a gap separates the zeros from the rest
        return _PowerLawTail(log_floor, censored_mass, 0.0, 1.0)
    # The growth per octave is 2^p. A density that rises toward the bulk is no evidence of an atom,
    # so p exceeds 1 only as far as a >= 0 requires.
    min_growth = 1 + first_octave_mass / censored_mass
    growth = max(min_growth, min(2.0, second_octave_mass / first_octave_mass))
    continuous_mass = min(censored_mass, first_octave_mass / (growth - 1))
    zero_mass = censored_mass - continuous_mass
    return _PowerLawTail(log_floor, zero_mass, continuous_mass, math.log2(growth))
