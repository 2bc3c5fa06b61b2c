"""The fixed points of the variance map, and their stability."""

import pytest
from pytest import approx

import isometry as iso


def test_critical_gelu_point_is_the_unstable_one_of_two():
    network = iso.critical("gelu", 9)
    lower, upper = iso.fixed_points(network)
    assert lower.stable
    assert not upper.stable
    assert upper.q == approx(network.q_star)
    assert upper.chi == approx(1.0)


@pytest.fixture(scope="module")
def chaotic_points():
    return iso.fixed_points(iso.mlp(9, sigma_w=1.5))


def test_zero_is_unstable_in_the_chaotic_phase(chaotic_points):
    zero, _ = chaotic_points
    assert zero.q == 0
    assert zero.slope == approx(2.25)
    assert not zero.stable


def test_chaotic_point_is_the_limit_of_propagation(chaotic_points):
    _, point = chaotic_points
    assert point.q == approx(iso.propagate(iso.mlp(200, sigma_w=1.5), None).q[-1])
    assert point.correlation == approx(0, abs=1e-9)


def test_growing_residual_stream_has_no_fixed_point():
    assert iso.fixed_points(iso.mlp(9, residual=0.1, sigma_b=0.1)) == []
