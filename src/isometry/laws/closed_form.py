"""The Marchenko-Pastur and semicircle laws, in closed form."""

import math
from abc import abstractmethod

import numpy as np

from isometry.array_types import FloatArray
from isometry.errors import InvalidLaw
from isometry.laws.base import Band, Law
from isometry.laws.series import to_moments
from isometry.validation import validate_real

_BISECTION_COUNT = 54  # reduces an interval of length pi to rounding


class _SingleBandLaw(Law):
    """A law with one band, known free cumulants and an optional atom of `zero_mass` at 0.

    The band is parametrized as x = `center` - `radius` cos(angle), for angles from 0 to pi.
    """

    def __init__(self, center: float, radius: float, zero_mass: float = 0.0) -> None:
        self.center = center
        self.radius = radius
        self.zero_mass = zero_mass

    @abstractmethod
    def _compute_band_cdf(self, angle: FloatArray) -> FloatArray:
        """Return the fraction of the band's mass between the angles 0 and `angle`."""

    @property
    def atoms(self) -> dict[float, float]:
        return {0.0: self.zero_mass} if self.zero_mass else {}

    @property
    def bands(self) -> list[Band]:
        return [(self.center - self.radius, self.center + self.radius)]

    def _compute_edge_factors(self, x: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return sqrt(x - low) and sqrt(high - x), with `x` clipped to the band."""
        [(low, high)] = self.bands
        return np.sqrt((x - low).clip(0, high - low)), np.sqrt((high - x).clip(0, high - low))

    def _cdf(self, x: FloatArray) -> FloatArray:
        band_cdf = self._compute_band_cdf(2 * np.arctan2(*self._compute_edge_factors(x)))
        return np.where(x >= 0, self.zero_mass, 0.0) + (1 - self.zero_mass) * band_cdf.clip(0, 1)

    def _ppf(self, q: FloatArray) -> FloatArray:
        band_q = (q - self.zero_mass) / (1 - self.zero_mass)
        angle = np.full(len(q), math.pi / 2)
        for iteration in range(_BISECTION_COUNT):
            step = math.pi / 2 ** (iteration + 2)
            angle += np.where(self._compute_band_cdf(angle) < band_q, step, -step)
        [(low, _)] = self.bands
        return np.where(band_q <= 0, 0.0, low + 2 * self.radius * np.sin(angle / 2) ** 2)

    def _compute_moment(self, order: int) -> float:
        return float(to_moments(self._compute_free_cumulants(order))[-1])

    def var(self) -> float:
        return float(self._compute_free_cumulants(2)[1])


class MarchenkoPastur(_SingleBandLaw):
    """The Marchenko-Pastur law of mean 1, as `marchenko_pastur` returns it.

    Args:
        ratio: The aspect ratio, which is also the variance.

    Example:
        >>> MarchenkoPastur(2.0).atoms
        {0.0: 0.5}
    """

    def __init__(self, ratio: float) -> None:
        super().__init__(1 + ratio, 2 * math.sqrt(ratio), zero_mass=max(0.0, 1 - 1 / ratio))
        self.ratio = ratio

    def _pdf(self, x: FloatArray) -> FloatArray:
        numerator = np.multiply(*self._compute_edge_factors(x))
        return numerator / (2 * math.pi * self.ratio * np.where(x > 0, x, 1))

    def _compute_band_cdf(self, angle: FloatArray) -> FloatArray:
        sqrt_ratio = math.sqrt(min(self.ratio, 1 / self.ratio))
        sine = sqrt_ratio * np.sin(angle)
        argument = np.arctan2(sine, 1 - sqrt_ratio * np.cos(angle))
        return (angle + argument - (argument - sine) / sqrt_ratio**2) / math.pi

    def _compute_free_cumulants(self, count: int) -> FloatArray:
        return self.ratio ** np.arange(count, dtype=float)


class Semicircle(_SingleBandLaw):
    """Wigner's semicircle law, as `semicircle` returns it.

    Args:
        center: The mean.
        radius: Half the length of the support, which is twice the standard deviation.

    Example:
        >>> Semicircle(0.0, 2.0).var()
        1.0
    """

    def __init__(self, center: float, radius: float) -> None:
        super().__init__(center, radius)

    def _pdf(self, x: FloatArray) -> FloatArray:
        return 2 * np.multiply(*self._compute_edge_factors(x)) / (math.pi * self.radius**2)

    def _compute_band_cdf(self, angle: FloatArray) -> FloatArray:
        return (angle - np.sin(2 * angle) / 2) / math.pi

    def _compute_free_cumulants(self, count: int) -> FloatArray:
        return np.r_[self.center, self.radius**2 / 4, np.zeros(count)][:count]


def marchenko_pastur(ratio: float) -> MarchenkoPastur:
    """Return the Marchenko-Pastur law with the aspect ratio `ratio`.

    It is the limiting eigenvalue law of X X^T / n, where X has the shape (ratio * n, n) and
    independent entries of variance 1.

    Args:
        ratio: The number of rows of X over its number of columns, from 1e-6 to 1e6.

    Returns:
        A law with mean 1 and variance `ratio`. If `ratio` > 1, it has the mass 1 - 1 / ratio at 0.

    Raises:
        InvalidLaw: If `ratio` is not a number in that range.

    Example:
        >>> marchenko_pastur(0.25).support()
        (0.25, 2.25)
    """
    return MarchenkoPastur(validate_real("ratio", ratio, 1e-6, 1e6, InvalidLaw))


def semicircle(variance: float = 1.0, mean: float = 0.0) -> Semicircle:
    """Return Wigner's semicircle law with the given `variance` and `mean`.

    It is the limiting eigenvalue law of a symmetric matrix with independent entries.

    Args:
        variance: The variance, from 1e-60 to 1e60.
        mean: The center of the support, at most 1e30 in magnitude.

    Returns:
        A law whose support extends two standard deviations to each side of `mean`.

    Raises:
        InvalidLaw: If `variance` or `mean` is not a number in its range.

    Example:
        >>> semicircle(variance=4, mean=1).support()
        (-3.0, 5.0)
    """
    radius = 2 * math.sqrt(validate_real("variance", variance, 1e-60, 1e60, InvalidLaw))
    return Semicircle(validate_real("mean", mean, -1e30, 1e30, InvalidLaw), radius)
