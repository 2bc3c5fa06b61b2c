"""Identification of a model's pointwise function as a multiple of a named activation."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from isometry.array_types import FloatArray
from isometry.errors import InvalidNetwork, IsometryError, UnsupportedModel
from isometry.graph.blocks import ActivationBlock
from isometry.graph.lru_cache import LruCache
from isometry.graph.pointwise import PointwiseEvaluator
from isometry.graph.probes import PointwiseFunction
from isometry.network.activation_function import ActivationFunction
from isometry.network.activations import ACTIVATION_NAMES, activation

# `_iterate_candidates` reads the first four points: 0, 1, -1 and a small positive one.
_TEST_POINTS = np.r_[0.0, 1.0, -1.0, np.geomspace(0.013, 40, 30), -np.geomspace(0.017, 50, 30)]
_MATCH_TOLERANCE = 1e-6  # allows for constants that the model stores in single precision
_DERIVATIVE_TOLERANCE = 1e-3  # a handwritten backward pass may have rounded constants
_MAX_CACHE_SIZE = 256
# For functions that belong to no graph, by their values and derivatives at the test points.
_cache: LruCache[tuple[ActivationFunction, float]] = LruCache(_MAX_CACHE_SIZE)


def identify_activation(function: PointwiseFunction) -> tuple[ActivationFunction, float]:
    """Return the activation phi and the gain c for which `function` equals c * phi.

    If no named activation matches, phi is a custom activation that calls `function`, and c is 1.
    """
    values, derivatives = function(_TEST_POINTS)

    def create_activation() -> tuple[ActivationFunction, float]:
        if result := _match_named_activation(values, derivatives):
            return result
        return activation(lambda x: function(x)[0], derivative=lambda x: function(x)[1]), 1.0

    cache = function.activation_cache if isinstance(function, PointwiseEvaluator) else _cache
    return cache.get_or_create((values.tobytes(), derivatives.tobytes()), create_activation)


def identify_block_activation(block: ActivationBlock) -> tuple[ActivationFunction, float]:
    """Return `identify_activation(block.function)`, or raise an error that names `block`."""
    try:
        return identify_activation(block.function)
    except IsometryError as error:
        raise UnsupportedModel(f"{block.label}: {error}") from error


def has_surrogate_gradient(block: ActivationBlock) -> bool:
    """Return whether the backward pass of `block` is not the derivative of its forward pass."""
    phi, gain = identify_block_activation(block)
    _, derivatives = block.function(_TEST_POINTS)
    # The first three points can be kinks, where libraries differ in the derivative.
    expected = gain * phi.compute_derivative(_TEST_POINTS[3:])
    atol = _DERIVATIVE_TOLERANCE * abs(gain)
    return not np.allclose(derivatives[3:], expected, rtol=_DERIVATIVE_TOLERANCE, atol=atol)


def _match_named_activation(
    values: FloatArray, derivatives: FloatArray
) -> tuple[ActivationFunction, float] | None:
    """Return the first candidate that is proportional to `values`, with its least-squares gain.

    `values` and `derivatives` are sampled at the test points, and determine the candidates'
    parameters.
    """
    for candidate in _iterate_candidates(values, derivatives):
        expected = candidate(_TEST_POINTS)
        gain = float(f"{values @ expected / (expected @ expected):.7g}")
        atol = _MATCH_TOLERANCE * abs(gain)
        if gain and np.allclose(values, gain * expected, rtol=_MATCH_TOLERANCE, atol=atol):
            return candidate, gain
    return None


def _iterate_candidates(
    values: FloatArray, derivatives: FloatArray
) -> Iterator[ActivationFunction]:
    """Yield the named activations, then those with a parameter fitted at the test points.

    `values` and `derivatives` are those of the unknown function at the test points.
    """
    yield from map(activation, ("linear", *ACTIVATION_NAMES))
    x = _TEST_POINTS[3]
    with np.errstate(all="ignore"):
        negative_slope = -values[2] / values[1]
        # For sin(w x), the ratio of the derivatives at x and 0 is 1 - 2 sin^2(w x / 2).
        half_angle_sine = math.sqrt(abs(2 * (1 - derivatives[3] / derivatives[0]))) / 2
        frequency = 2 * np.arcsin(half_angle_sine) / x
    parameters = {
        "leaky_relu": negative_slope,
        "elu": negative_slope / -math.expm1(-1),
        "sin": frequency,
    }
    for name, parameter in parameters.items():
        with suppress(InvalidNetwork):
            yield activation(name, float(f"{parameter:.7g}"))
