"""The rate at which the spectra of single trials converge to the infinite-width limit."""

import logging
import math
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
lazy from scipy.stats import linregress

from isometry.array_types import FloatArray
from isometry.errors import InvalidInput
from isometry.laws.base import Law
from isometry.laws.discrete_laws import Empirical
from isometry.network.network import Network
from isometry.simulation.ensemble import simulate
from isometry.spectrum.distances import compute_kolmogorov_distance
from isometry.spectrum.sample import SampleSpectrum
from isometry.theory.prediction import predict
from isometry.validation import Seed, create_generator, validate_integer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Convergence:
    """Distances from the infinite-width limit, with a fit of constant * width ** -rate.

    Attributes:
        widths: The simulated widths, in ascending order.
        distances: The Kolmogorov distance of each trial, with one row per width.
        rate: The exponent of the least-squares fit, or NaN if fewer than two distances are nonzero.
        rate_error: The standard error of `rate`, or NaN if fewer than three distances are nonzero.
        constant: The coefficient of the fit.

    Example:
        >>> import isometry as iso
        >>> iso.converge(iso.mlp(1, "relu"), widths=(8, 16), trials=3, seed=0).distances.shape
        (2, 3)
    """

    widths: FloatArray
    distances: FloatArray
    rate: float
    rate_error: float
    constant: float


def converge(
    network: Network,
    widths: Iterable[int] = (32, 64, 128, 256, 512),
    trials: int = 4,
    seed: Seed = None,
    *,
    executor: Executor | None = None,
    device: str | None = None,
    decoupled: bool = False,
) -> Convergence:
    """Return the distance of single trials of `network` from its prediction, at each of `widths`.

    Args:
        network: The network to predict and to simulate.
        widths: At least two different input widths.
        trials: The number of trials per width. They are not pooled.
        seed: An int, a NumPy generator or a seed sequence, or None for a random seed.
        executor: A `concurrent.futures.Executor` that runs the trials.
        device: A PyTorch device such as "cuda".
        decoupled: Whether each activation's derivatives come from an independent copy of the
            layer's weights.

    Returns:
        The Kolmogorov distances, and the power law that is fitted to them.

    Raises:
        InvalidInput: If there are fewer than two widths, or `simulate` rejects an argument.

    Example:
        >>> import isometry as iso
        >>> iso.converge(iso.mlp(1, "relu"), widths=(8, 128), seed=0).rate > 0
        True
    """
    sorted_widths = sorted({validate_integer("each of widths", width) for width in widths})
    if len(sorted_widths) < 2:
        raise InvalidInput(
            f"widths must contain at least two different values, got {sorted_widths}"
        )
    logger.info("Predicting the infinite-width spectrum")
    limit = predict(network).log_singular_values
    rng = create_generator(seed)
    distances = []
    for width in reversed(sorted_widths):  # widest first, so that a memory error comes early
        sample = simulate(
            network, width, trials, rng, executor=executor, device=device, decoupled=decoupled
        )
        distances.append(compute_trial_distances(limit, sample))
        logger.info("Mean Kolmogorov distance at width %d: %.3g", width, np.mean(distances[-1]))
    return _fit_power_law(np.array(sorted_widths), np.array(distances[::-1]))


def compute_trial_distances(limit: Law, sample: SampleSpectrum) -> list[float]:
    """Return the Kolmogorov distance of each trial of `sample` from `limit`, a law of ln s."""
    return [compute_kolmogorov_distance(limit, Empirical(trial)) for trial in sample.trials]


def _fit_power_law(widths: FloatArray, distances: FloatArray) -> Convergence:
    # A trial can match a discrete law exactly, so the trials are averaged before the logarithm.
    mean_distances = distances.mean(axis=1)
    is_positive = mean_distances > 0
    if is_positive.sum() < 2:
        return Convergence(widths, distances, rate=math.nan, rate_error=math.nan, constant=0.0)
    fit = linregress(np.log(widths[is_positive]), np.log(mean_distances[is_positive]))
    return Convergence(
        widths,
        distances,
        rate=-float(fit.slope),
        rate_error=float(fit.stderr) if is_positive.sum() > 2 else math.nan,
        constant=math.exp(fit.intercept),
    )
