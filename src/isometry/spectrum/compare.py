"""A statistical test of whether two spectra, or a law and a sample, agree.

A sample is tested on three statistics: log_mean, ln(1 + spread) and the quantiles of ln s. Each
tolerance combines the sampling variation between trials with the accuracy of the finite-width
prediction.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from isometry.array_types import FloatArray
from isometry.errors import InvalidInput
from isometry.laws.base import Law
from isometry.laws.discrete_laws import Empirical, empirical
from isometry.spectrum.distances import compute_distances, compute_log_law_distances
from isometry.spectrum.sample import MeasuredSpectrum, SampleSpectrum, summarize_log_values
from isometry.spectrum.spectrum import (
    MAX_SPREAD_PER_WIDTH,
    MIN_PREDICTED_WIDTH,
    FiniteSpectrum,
    Spectrum,
)

_SIGNIFICANCE_LEVEL = 0.01  # of each of the three tests
_CRITICAL_Z = -special.ndtri(_SIGNIFICANCE_LEVEL / 2)
# The error of a finite-width prediction, relative to its scatter or its finite-width correction.
_RELATIVE_PREDICTION_ERROR = 0.5
_MIN_QUANTILE_TOLERANCE = 0.05  # in ln s: no single value is predicted more accurately
_POSITIONS_SUMMARY_ERROR = 0.15  # of a spread predicted over positions, and of its samples
_QUANTILE_LEVELS = np.linspace(0.05, 0.95, 19)
_ROUNDING_TOLERANCE = 1e-6


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        ks: The Kolmogorov-Smirnov distance, the largest difference between the two CDFs.
        wasserstein: The Wasserstein-1 distance, the mean displacement in s.
        consistent: Whether sampling variation can explain the difference.
        too_narrow: Whether the sample's width is too small even for a finite-width prediction.
        note: The reasons for an inconsistency or for `too_narrow`, or an empty string.

    Example:
        >>> compare([1.0, 2.0], [1.0, 2.0])
        Comparison(ks=0.0, wasserstein=0.0, consistent=True, too_narrow=False, note='')
    """

    ks: float
    wasserstein: float
    consistent: bool
    too_narrow: bool
    note: str


class _Expectation(NamedTuple):
    """The distribution of one trial under the null hypothesis.

    A summary is the pair (log_mean, ln(1 + spread)).
    """

    summary: FloatArray
    summary_scatter: FloatArray
    width_correction: FloatArray  # the summary at the sample's width minus that at infinite width
    law: Law  # of ln s
    quantile_scatter: FloatArray  # at `_QUANTILE_LEVELS`
    trial_count: float = math.inf  # from which the expectation was estimated


def compare(first: Any, second: Any) -> Comparison:
    """Return the distances between `first` and `second`, and whether they are consistent.

    A sample is tested against the prediction at its own width, but the distances are to the
    spectrum as passed. The order of the arguments does not matter.

    Args:
        first: A `Spectrum`, a `Law` or an array of sampled values.
        second: Another `Spectrum` if `first` is one, or else a `Law` or an array.

    Returns:
        The distances, and the outcome of tests of the mean, the spread and the quantiles, each at
        a significance level of 1%.

    Raises:
        InvalidInput: If only one of the arguments is a `Spectrum`.

    Example:
        >>> import isometry as iso
        >>> network = iso.mlp(3, "linear")
        >>> iso.compare(iso.predict(network), iso.simulate(network, width=16, seed=0)).consistent
        True
    """
    if not (isinstance(first, Spectrum) or isinstance(second, Spectrum)):
        return _compare_laws(_to_law(first), _to_law(second))
    for argument in (first, second):
        if not isinstance(argument, Spectrum):
            raise InvalidInput(
                "compare requires two spectra, or a law and a sample; got a spectrum and a "
                f"{type(argument).__name__}. Pass the spectrum's .singular_values instead."
            )
    return _compare_spectra(first, second)


def _to_law(value: Any) -> Law:
    return value if isinstance(value, Law) else empirical(value)


def _compare_laws(first: Law, second: Law) -> Comparison:
    ks, wasserstein = compute_distances(first, second)
    samples = [law for law in (first, second) if isinstance(law, Empirical)]
    tolerance = _ROUNDING_TOLERANCE
    if samples:
        tolerance += _compute_cdf_bound(1 / sum(1 / len(sample.values) for sample in samples))
    differences = ["the shape differs significantly"] if ks > tolerance else []
    return _create_comparison(ks, wasserstein, differences)


def _compare_spectra(first: Spectrum, second: Spectrum) -> Comparison:
    log_floor = max(getattr(spectrum, "log_floor", -math.inf) for spectrum in (first, second))
    ks, wasserstein = compute_log_law_distances(
        first.log_singular_values, second.log_singular_values, log_floor
    )
    reference, sample = sorted(
        [first, second], key=lambda spectrum: len(getattr(spectrum, "trials", ()))
    )
    if not isinstance(sample, SampleSpectrum):
        tolerance = _ROUNDING_TOLERANCE + first.cdf_error + second.cdf_error
        return _create_comparison(ks, wasserstein, ["the laws differ"] if ks > tolerance else [])
    differences = [
        f"the {statistic} differs significantly"
        for statistic in _find_differing_statistics(reference, sample, log_floor)
    ]
    return _create_comparison(ks, wasserstein, differences, _check_sample_width(reference, sample))


def _create_comparison(
    ks: float, wasserstein: float, differences: list[str], width_warning: str = ""
) -> Comparison:
    return Comparison(
        ks=ks,
        wasserstein=wasserstein,
        consistent=not differences,
        too_narrow=bool(width_warning),
        note="; ".join(filter(None, [*differences, width_warning])),
    )


def _check_sample_width(reference: Spectrum, sample: SampleSpectrum) -> str:
    """Return a warning if `sample` is too narrow for the prediction `reference`, or else ""."""
    bulk_spread = np.nan_to_num(_get_bulk_spread(reference))
    min_width = max(MIN_PREDICTED_WIDTH, bulk_spread / MAX_SPREAD_PER_WIDTH)
    if isinstance(reference, SampleSpectrum) or sample.width >= min_width:
        return ""
    return (
        f"a prediction at spread {reference.spread:.3g} requires a width of at least "
        f"{min_width:,.0f}, got {sample.width}"
    )


def _compute_cdf_bound(sample_size: float) -> float:
    """Return the Dvoretzky-Kiefer-Wolfowitz-Massart bound on the KS distance for `sample_size`.

    It holds for independent values. Singular values repel each other, and deviate less.
    """
    return math.sqrt(math.log(2 / _SIGNIFICANCE_LEVEL) / (2 * sample_size))


def _get_summary(spectrum: Spectrum) -> FloatArray:
    return np.array([spectrum.log_mean, math.log1p(spectrum.spread)])


def _summarize_trials(sample: SampleSpectrum) -> FloatArray:
    """Return one summary per trial of `sample` whose Jacobian is not zero."""
    nonzero_trials = [trial for trial in sample.trials if trial.max() > -math.inf]
    log_means, spreads = np.array([summarize_log_values(trial) for trial in nonzero_trials]).T
    return np.c_[log_means, np.log1p(spreads)]


def _get_bulk_spread(spectrum: Spectrum) -> float:
    return spectrum.bulk_spread or spectrum.spread


def _count_independent_trials(sample: SampleSpectrum) -> int:
    """Return the trial count of `sample`, or 1 for a real model, whose examples share weights."""
    return 1 if isinstance(sample, MeasuredSpectrum) else len(sample.trials)


def _select_quantiles(sorted_values: FloatArray) -> FloatArray:
    return sorted_values[(_QUANTILE_LEVELS * len(sorted_values)).astype(int)]


def _compute_expectation(reference: Spectrum, sample: SampleSpectrum) -> _Expectation:
    """Return the distribution that `reference` implies for one trial at the width of `sample`."""
    prediction = reference
    correction = np.zeros(2)
    predictor = reference.finite_width_predictor
    if predictor and not isinstance(reference, FiniteSpectrum):
        prediction = predictor.predict_for_sample(sample)
        correction = _get_summary(prediction) - _get_summary(predictor.limit)
    if not isinstance(prediction, FiniteSpectrum):
        return _approximate_expectation(reference, sample.width)
    log_spread_scatter = prediction.spread_scatter / (1 + prediction.spread)
    return _Expectation(
        summary=_get_summary(reference) + correction,
        summary_scatter=np.array([prediction.log_mean_scatter, log_spread_scatter]),
        width_correction=correction,
        law=prediction.log_singular_values,
        quantile_scatter=_select_quantiles(prediction.scatter),
    )


def _approximate_expectation(reference: Spectrum, width: int) -> _Expectation:
    """Return an expectation from `reference`, assuming the scatter of `width` independent units."""
    spread = _get_bulk_spread(reference)
    scatter = math.sqrt((2 + spread) * min(1.0, spread) / width)
    model_error = _POSITIONS_SUMMARY_ERROR if reference.bulk_spread else 0.0
    expectation = _Expectation(
        summary=_get_summary(reference),
        summary_scatter=np.full(2, math.hypot(scatter, model_error)),
        width_correction=np.zeros(2),
        law=reference.log_singular_values,
        quantile_scatter=np.full(len(_QUANTILE_LEVELS), scatter / 2),
    )
    if not isinstance(reference, SampleSpectrum):
        return expectation
    return expectation._replace(
        summary=_summarize_trials(reference).mean(axis=0),
        trial_count=_count_independent_trials(reference),
    )


def _find_differing_statistics(
    reference: Spectrum, sample: SampleSpectrum, log_floor: float
) -> list[str]:
    """Return the names of the statistics on which `sample` differs from `reference`.

    The shape comparison does not resolve values of ln s below `log_floor`.
    """
    if -math.inf in (sample.log_mean, reference.log_mean):
        return ["rank"] if sample.log_mean != reference.log_mean else []
    expected = _compute_expectation(reference, sample)
    summaries = _summarize_trials(sample)
    # The ratio of the standard error of the difference to the scatter of one trial.
    error_ratio = math.sqrt(1 / _count_independent_trials(sample) + 1 / expected.trial_count)
    scatter = np.fmax(expected.summary_scatter, summaries.std(axis=0))
    sampling_error = scatter * error_ratio * _CRITICAL_Z + _ROUNDING_TOLERANCE
    model_error = _RELATIVE_PREDICTION_ERROR * np.fmax(scatter, np.abs(expected.width_correction))
    deviations = np.abs(summaries.mean(axis=0) - expected.summary)
    mean_differs, spread_differs = deviations > np.hypot(sampling_error, model_error)
    shape_differs = _has_different_shape(
        expected, sample, error_ratio, reference.cdf_error, log_floor
    )
    outcomes = {"mean": mean_differs, "spread": spread_differs, "shape": shape_differs}
    return [name for name, differs in outcomes.items() if differs]


def _has_different_shape(
    expected: _Expectation,
    sample: SampleSpectrum,
    error_ratio: float,
    cdf_error: float,
    log_floor: float,
) -> bool:
    """Return whether a quantile of `sample` is outside its tolerances in both ln s and level.

    `expected` holds the reference law and the scatter of its quantiles. `error_ratio` is the
    standard error of the difference divided by the scatter of one trial. `cdf_error` is added to
    the level tolerance, and reference quantiles are clamped to at least `log_floor`.
    """
    value_count = min(sample.width, len(sample.trials[0]))
    index_tolerance = 1 + _RELATIVE_PREDICTION_ERROR * math.sqrt(value_count) / 2
    level_tolerance = (
        _compute_cdf_bound(value_count / error_ratio**2) + index_tolerance / value_count + cdf_error
    )
    trial_quantiles = np.array([_select_quantiles(np.sort(trial)) for trial in sample.trials])
    observed_scatter = np.ma.masked_invalid(trial_quantiles).std(axis=0).filled(0)
    scatter = np.fmax(expected.quantile_scatter, observed_scatter)
    value_tolerance = scatter * (1 + error_ratio * _CRITICAL_Z) + _MIN_QUANTILE_TOLERANCE

    law, sample_law = expected.law, sample.log_singular_values
    levels = np.maximum(_QUANTILE_LEVELS, law.unresolved_fraction + _ROUNDING_TOLERANCE)
    quantiles = np.maximum(law.ppf(levels), log_floor)
    lower, upper = quantiles - value_tolerance, quantiles + value_tolerance
    has_excess_below = sample_law.cdf(lower) > law.cdf(quantiles) + level_tolerance
    has_excess_above = sample_law.cdf(upper) < _QUANTILE_LEVELS - level_tolerance
    return bool(((has_excess_below & (lower >= log_floor)) | has_excess_above).any())
