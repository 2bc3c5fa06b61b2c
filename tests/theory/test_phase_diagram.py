"""The phase diagram, compared with a published critical point and with `fixed_points`."""

import math

import numpy as np
import pytest
from pytest import approx

import isometry as iso


def test_tanh_is_critical_at_the_published_point():
    diagram = iso.phase_diagram("tanh", np.sqrt([1.75, 1.77]), [math.sqrt(0.05)])
    assert diagram.chi[0, 0] < 1 < diagram.chi[0, 1]
    sigma_w, sigma_b = diagram.critical_line.T
    assert np.interp(math.sqrt(0.05), sigma_b, sigma_w) ** 2 == approx(1.76, abs=0.01)


@pytest.mark.parametrize("activation", ["tanh", "hard_tanh", "sin", "elu"])
@pytest.mark.parametrize("sigma_w", [0.6, 1.3])
def test_diagram_agrees_with_fixed_points(activation, sigma_w):
    """Mehler's series and quadrature are independent computations of the correlation map."""
    diagram = iso.phase_diagram(activation, [sigma_w], [0.15])
    [point] = iso.fixed_points(iso.mlp(2, activation, sigma_w=sigma_w, sigma_b=0.15))
    assert diagram.q.item() == approx(point.q, rel=1e-4)
    assert diagram.chi.item() == approx(point.chi, rel=1e-4)
    assert diagram.depth_scale.item() == approx(point.correlation_depth, rel=5e-3)


@pytest.mark.parametrize(
    ("sigma_b", "message"), [([0.1, -2.0], "got -2"), ([], r"got an array of shape \(0,\)")]
)
def test_invalid_axis_is_rejected(sigma_b, message):
    with pytest.raises(iso.InvalidInput, match=f"sigma_b must be .* {message}"):
        iso.phase_diagram("relu", [1.0], sigma_b)
