"""`Spectrum`, the distribution of a Jacobian's singular values, and its finite-width prediction."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from isometry.array_types import FloatArray
from isometry.laws.base import Law
from isometry.laws.discrete_laws import Discrete, Empirical

# The range in which finite-width predictions have been validated against simulation.
MIN_PREDICTED_WIDTH = 16
MAX_SPREAD_PER_WIDTH = 5.0

_NEGLIGIBLE_TAIL_MASS = 1e-6  # no practical width has a singular value in such a tail
_EDGE_TOLERANCE = 1e-3  # in ln s: an edge this close to the tail's quantile counts as reached


class FiniteWidthPredictor(Protocol):
    """The theory's predictions for finite-width instances of one network."""

    @property
    def outliers(self) -> FloatArray:
        """The ln s that lie outside the bulk at infinite width, in ascending order."""

    @property
    def limit(self) -> Spectrum:
        """The spectrum at infinite width, in the approximation that the predictor uses."""

    def predict_for_sample(self, sample: Any) -> Spectrum:
        """Return the prediction at the width of `sample`, a `SampleSpectrum`."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Spectrum:
    """The distribution of the singular values s of a Jacobian: predicted, simulated or measured.

    Attributes:
        log_singular_values: The law of ln s, which never underflows. Zeros are an atom at -inf.
        singular_values: The law of s.
        eigenvalues: The law of s^2, the eigenvalues of the Jacobian's Gram matrix.
        log_mean: ln E s^2, the logarithm of the mean squared gain.
        spread: Var(s^2) / (E s^2)^2, the squared coefficient of variation of s^2. It is 0 for an
            isometry.
        cdf_error: A bound on the error of the CDF if the law is an approximation, or else 0.
        finite_width_predictor: The source of `outliers` and of the finite-width prediction that
            `compare` uses, if there is one.
        dense_equivalent_predictor: That of a dense network with the same outliers, if there is one.
        bulk_spread: The spread without the low-mass bands, if the law has any outside its bulk.
        value_count: The number of singular values, if the law describes one specific size.

    Example:
        >>> import isometry as iso
        >>> spectrum = iso.simulate(iso.mlp(2, "linear", sigma_w=2.0), width=4, seed=0)
        >>> isinstance(spectrum, iso.Spectrum), round(float(spectrum.singular_values.median()), 9)
        (True, 4.0)
    """

    log_singular_values: Law
    singular_values: Law
    eigenvalues: Law
    log_mean: float
    spread: float
    cdf_error: float = 0.0
    finite_width_predictor: FiniteWidthPredictor | None = None
    dense_equivalent_predictor: FiniteWidthPredictor | None = None
    bulk_spread: float | None = None
    value_count: int | None = None

    @property
    def outliers(self) -> FloatArray:
        """The predicted ln s that lie outside the bulk at infinite width, in ascending order."""
        predictor = self.finite_width_predictor or self.dense_equivalent_predictor
        return predictor.outliers if predictor else np.empty(0)

    @property
    def effective_log_range(self) -> tuple[float, float]:
        """The smallest and largest ln s, excluding tails that no finite width reaches."""
        law = self.log_singular_values
        if not law.bands or isinstance(law, Discrete):
            return law.support()
        tail_mass = 0.5 / self.value_count if self.value_count else _NEGLIGIBLE_TAIL_MASS
        edges = np.array(law.support())
        quantiles = law.ppf([tail_mass, 1 - tail_mass])
        is_reached = np.isclose(edges, quantiles, rtol=0, atol=_EDGE_TOLERANCE) | (edges == -np.inf)
        low, high = np.where(is_reached, edges, quantiles)
        return low, high

    def _format_fields(self) -> str:
        text = f"log_mean={self.log_mean:.6g}, spread={self.spread:.6g}"
        return f"{text}, cdf_error={self.cdf_error:.2g}" if self.cdf_error else text

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._format_fields()})"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FiniteSpectrum(Spectrum):
    """The predicted spectrum of a typical instance of a network at a finite width.

    The laws, `log_mean` and `spread` describe that instance. A scatter is a standard deviation
    across random initializations. The remaining attributes are those of `Spectrum`.

    Attributes:
        log_singular_values: The empirical law of the typical ln s.
        singular_values: The empirical law of the typical s.
        eigenvalues: The empirical law of the typical s^2.
        width: The input width.
        typical: The median of each ln s, in ascending order. It is -inf for a value that is
            typically 0.
        scatter: The standard deviation of each ln s. It is 0 where `typical` is -inf.
        shared_scatter: The part of `scatter` that adjacent values have in common.
        log_mean_scatter: The standard deviation of `log_mean`.
        spread_scatter: The standard deviation of `spread`.

    Example:
        >>> import isometry as iso
        >>> iso.predict(iso.mlp(2, "linear"), width=16).rank
        16
    """

    log_singular_values: Empirical
    singular_values: Empirical
    eigenvalues: Empirical
    width: int
    typical: FloatArray
    scatter: FloatArray
    shared_scatter: FloatArray
    log_mean_scatter: float
    spread_scatter: float

    @property
    def rank(self) -> int:
        """The number of singular values that are typically nonzero."""
        return int(np.isfinite(self.typical).sum())

    @property
    def largest(self) -> float:
        """The typical largest singular value."""
        return float(self.singular_values.values[-1])

    @property
    def smallest(self) -> float:
        """The typical smallest singular value."""
        return float(self.singular_values.values[0])

    @property
    def log_condition_number(self) -> float:
        """The logarithm of `condition_number`, which does not overflow."""
        has_full_rank = self.rank == len(self.typical)
        return float(self.typical[-1] - self.typical[0]) if has_full_rank else math.inf

    @property
    def condition_number(self) -> float:
        """The largest singular value over the smallest, or inf if the rank is not full."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_condition_number))

    def _format_fields(self) -> str:
        return f"{super()._format_fields()}, width={self.width}, rank={self.rank}"
