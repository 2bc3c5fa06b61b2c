import pickle

import numpy as np
import pytest

import isometry as iso
from isometry.network.activations import ACTIVATION_NAMES

GRID = np.linspace(-9, 9, 998)


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_definition_matches_pytorch(name):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    special_cases = {
        "linear": torch.clone,
        "hard_tanh": functional.hardtanh,
        "gelu_tanh": torch.nn.GELU("tanh"),
    }
    function = special_cases.get(name) or getattr(functional, name, None) or getattr(torch, name)
    x = torch.tensor(GRID, requires_grad=True)
    expected_values = function(x)
    [expected_derivatives] = torch.autograd.grad(expected_values.sum(), x)
    activation = iso.activation(name)
    np.testing.assert_allclose(activation(GRID), expected_values.detach(), atol=1e-13)
    np.testing.assert_allclose(
        activation.compute_derivative(GRID), expected_derivatives, atol=1e-13
    )


def test_derivative_vanishes_at_stationary_points():
    for activation in map(iso.activation, ACTIVATION_NAMES):
        derivatives = activation.compute_derivative(activation.stationary_points)
        assert np.abs(derivatives).max(initial=0) < 1e-15, activation


def test_derivative_is_extremal_at_inflection_points():
    for activation in map(iso.activation, ACTIVATION_NAMES):
        for point in activation.inflection_points:
            left, right = activation.compute_derivative([point - 1e-5, point + 1e-5])
            assert abs(right - left) < 1e-14, activation


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_derivative_magnitude_is_monotonic_between_listed_points(name):
    activation = iso.activation(name)
    x = GRID[(GRID > 0) & (activation.quarter_period > GRID)] if activation.is_odd else GRID
    points = [*activation.kinks, *activation.inflection_points, *activation.stationary_points]
    points += [end for low, high, _ in activation.linear_intervals for end in (low, high)]
    for segment in np.split(x, np.searchsorted(x, sorted(points))):
        steps = np.diff(np.abs(activation.compute_derivative(segment)))
        assert (steps >= -1e-15).all() or (steps <= 1e-15).all()


def test_equivalent_names_share_one_instance():
    assert iso.activation("Hard-Tanh") is iso.activation("hard_tanh")
    assert iso.activation("swish") is iso.activation("SiLU")
    assert iso.activation("LeakyReLU(negative_slope=0.2)") is iso.activation("leaky_relu", 0.2)


def test_parameter_changes_the_function():
    assert iso.activation("elu", 2)(-30) == pytest.approx(-2)


@pytest.mark.parametrize("name", ["relu", "leaky_relu(0.2)"])
def test_unpickling_returns_the_shared_instance(name):
    assert pickle.loads(pickle.dumps(iso.activation(name))) is iso.activation(name)
