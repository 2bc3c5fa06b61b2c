import math
from functools import cache

import numpy as np
import pytest
from scipy import special

import isometry as iso

from support.laws import assert_law_identities


def predict_with_activation(activation):
    return iso.predict(iso.mlp(4, activation, sigma_w=1.3, sigma_b=0.2))


@cache
def compute_built_in_reference(name):
    """Return the spectrum for the activation `name`, some quantiles of ln s, and their density."""
    spectrum = predict_with_activation(name)
    quantiles = spectrum.log_singular_values.ppf(np.linspace(0.5, 0.99, 12))
    return spectrum, quantiles, spectrum.log_singular_values.pdf(quantiles)


@pytest.mark.parametrize(
    ("function", "options", "name"),
    [
        (np.tanh, {}, "tanh"),
        (np.vectorize(math.tanh), {}, "tanh"),
        (np.tanh, {"derivative": lambda x: 1 - np.tanh(x) ** 2}, "tanh"),
        (lambda x: np.clip(x, -1, 1), {}, "hard_tanh"),
        (lambda x: np.clip(x, -1, 1), {"kinks": [-1, 1]}, "hard_tanh"),
        (lambda x: x * (1 + special.erf(x / 2**0.5)) / 2, {}, "gelu"),
        (lambda x: np.where(x > 0, x, np.expm1(x)), {}, "elu"),
        (lambda x: x * special.expit(x), {}, "silu"),
    ],
)
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_callable_has_the_spectrum_of_the_built_in(function, options, name):
    actual = predict_with_activation(iso.activation(function, **options))
    expected, quantiles, expected_density = compute_built_in_reference(name)
    assert actual.log_mean == pytest.approx(expected.log_mean, rel=1e-6)
    assert actual.spread == pytest.approx(expected.spread, rel=1e-6)
    np.testing.assert_allclose(
        actual.log_singular_values.pdf(quantiles), expected_density, rtol=1e-6
    )


def test_kinks_are_located_at_arbitrary_points():
    activation = iso.activation(lambda x: np.clip(x, -0.731, 1.234))
    assert activation.kinks == pytest.approx((-0.731, 1.234))


def test_derivative_with_double_zeros_gives_a_valid_law():
    assert_law_identities(iso.predict(iso.mlp(2, lambda x: x + np.sin(x))).log_singular_values)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (np.sign, {}, "discontinuous"),
        (np.cbrt, {}, "infinite derivative"),
        (np.sqrt, {}, "NaN"),
        (np.sum, {}, "shape"),
        (math.tanh, {}, "failed on a NumPy array"),
        (np.ones_like, {}, "constant"),
        (lambda x: np.tanh(x.astype("float32")), {}, "double precision"),
        (np.tanh, {"derivative": np.cos}, "the numerical derivative there is"),
    ],
)
def test_invalid_callable_is_rejected(function, options, message):
    with pytest.raises(iso.IsometryError, match=message):
        iso.activation(function, **options)


def test_inputs_outside_the_resolved_range_are_rejected():
    with pytest.raises(iso.NotResolved, match="resolved only"):
        iso.predict(iso.mlp(1, lambda x: np.tanh(np.real(x)), input_variance=100.0))
