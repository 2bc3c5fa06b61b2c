"""Critical networks must have a mean squared singular value of 1 and the requested spread."""

import math

import numpy as np
import pytest
from pytest import approx

import isometry as iso
from isometry.network.activations import ACTIVATION_NAMES

MIN_LAYER_SPREAD = {"relu": 1, "leaky_relu": 0.9996, "selu": 0.16614, "sigmoid": 3.4488, "relu6": 1}


@pytest.mark.parametrize("activation", sorted(set(ACTIVATION_NAMES) - {"softplus", "linear"}))
def test_default_is_the_attainable_spread_nearest_to_one(activation):
    network = iso.critical(activation, 32)
    spectrum = iso.predict(network)
    assert spectrum.log_mean == approx(0, abs=1e-9)
    assert spectrum.spread == approx(network.criticality.spread)
    assert spectrum.spread == approx(32 * MIN_LAYER_SPREAD.get(activation, 1 / 32), rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"depth": 10**6},
        {"depth": 5, "weights": "gaussian", "spread": 6.0},
        {"depth": 9, "dropout": 0.05},
        {"depth": 3, "biases": "rademacher"},
        {"depth": 5, "singular_values": [1, 1.2]},
        {"widths": [30, 60, 60, 90], "readout": True},
        {"widths": [100, 100, 50], "spread": 0.7},
        {"depth": 20, "activation": np.arctan},
    ],
)
def test_network_is_critical_under_each_layer_option(options):
    spectrum = iso.predict(iso.critical(**options))
    assert spectrum.log_mean == approx(0, abs=1e-8)
    assert spectrum.spread == approx(options.get("spread", 1.0), rel=1e-8)


def test_network_with_a_norm_is_critical():
    assert iso.predict(iso.critical("tanh", 9, norm="layer")).log_mean == approx(0, abs=1e-9)


def test_branch_scale_gives_the_requested_spread():
    network = iso.critical("tanh", 50, spread=0.5, residual=True)
    rebuilt = iso.mlp(50, residual=network.criticality.branch_scale)
    assert iso.predict(rebuilt).spread == approx(0.5, rel=1e-9)


@pytest.fixture(scope="module")
def unstable_network():
    return iso.critical("gelu", 1000, q_star=0.3)


def test_criticality_reports_the_stability_of_the_fixed_point(unstable_network):
    assert not unstable_network.criticality.stable
    assert iso.critical("tanh", 1000).criticality.stable


def test_saved_network_stays_at_its_unstable_fixed_point(unstable_network, tmp_path):
    iso.save(unstable_network, tmp_path / "network.toml")
    assert iso.predict(iso.load(tmp_path / "network.toml")).log_mean == approx(0, abs=1e-9)


def test_input_range_ends_where_the_mean_changes_by_a_factor_of_two():
    network = iso.critical("silu", 60, spread=8.0)
    sigmas = {"sigma_w": network.sigma_w, "sigma_b": network.sigma_b}
    for variance, expected in zip(network.criticality.input_range, (0.5, 2.0), strict=True):
        perturbed = iso.mlp(60, "silu", input_variance=variance, **sigmas)
        assert math.exp(iso.predict(perturbed).log_mean) == approx(expected, rel=0.05)


def test_either_sigma_determines_the_other():
    """Schoenholz et al. (2017) put the edge of chaos of tanh at the variances 1.76 and 0.05."""
    network = iso.critical("tanh", 50, sigma_b=0.05**0.5)
    assert network.sigma_w**2 == approx(1.76, abs=0.005)
    assert iso.critical("tanh", 50, sigma_w=network.sigma_w).sigma_b == approx(network.sigma_b)


def test_spread_at_a_width_includes_the_outlier():
    network = iso.critical("relu", 30, spread=0.5, residual=True, width=96)
    spreads = [iso.simulate(network, 96, seed=seed).spread for seed in range(5)]
    assert np.median(spreads) == approx(0.5, rel=0.2)
    assert iso.predict(network).spread < 0.3


@pytest.mark.parametrize(
    ("activation", "depth", "options", "message"),
    [
        ("softplus", 10, {}, "no critical point"),
        ("relu", 10, {"spread": 1.0}, "always 10"),
        ("tanh", 9, {"spread": 1.0, "norm": "layer"}, "always"),
        ("selu", 10, {"spread": 1.0}, "from 1.66"),
        ("sin", 10, {"spread": 9.0}, "up to 5"),  # each layer adds (1 - exp(-2 q))^2 / 2
        ("tanh", 10, {"spread": 5.0, "weights": "gaussian"}, "above 10"),
        ("sigmoid", 10, {"q_star": 1.0}, "from 45"),
        ("relu", 5, {"sigma_b": 0.1}, "sigma_b can be from"),
        ("tanh", 100, {"spread": 30, "width": 16}, "the nearest attainable spread"),
    ],
)
def test_unattainable_request_reports_the_attainable_range(activation, depth, options, message):
    with pytest.raises(iso.NoCriticalPoint, match=message):
        iso.critical(activation, depth, **options)
