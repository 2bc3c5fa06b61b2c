"""Signal propagation, compared with closed-form kernels and with simulations."""

import math

import numpy as np
import pytest
from pytest import approx

import isometry as iso
from isometry.simulation.jacobians import FactorList
from isometry.simulation.rules import simulate_layers
from isometry.simulation.signal import ScaledSignal
from isometry.simulation.state import ForwardState, sample_input
from isometry.simulation.trial import Trial
from isometry.theory.propagation import group_layers

from support.position_networks import POSITION_NETWORKS


@pytest.fixture(scope="module")
def relu_propagation():
    return iso.propagate(iso.mlp(30, "relu", sigma_w=1.7), -0.4)


def test_relu_correlation_follows_the_arccosine_kernel(relu_propagation):
    expected = [-0.4]
    for _ in range(30):
        cosine = expected[-1]
        angle = math.acos(cosine)
        expected.append((math.sin(angle) + (math.pi - angle) * cosine) / math.pi)
    assert relu_propagation.correlation == approx(expected[1:], abs=1e-8)


def test_relu_variance_grows_geometrically(relu_propagation):
    chi = 1.7**2 / 2
    assert relu_propagation.chi == approx(chi)
    assert relu_propagation.q == approx(1.7**2 * chi ** np.arange(30))


def test_erf_correlation_follows_the_arcsine_kernel():
    variance = 1.5**2 + 0.3**2
    covariance = 0.2 * 1.5**2 + 0.3**2
    denominator = 1 + 2 * variance
    expected = math.asin(2 * covariance / denominator) / math.asin(2 * variance / denominator)
    result = iso.propagate(iso.mlp(1, "erf", sigma_w=1.5, sigma_b=0.3), 0.2)
    assert result.correlation[0] == approx(expected, abs=1e-8)


def simulate_unit_output(network, x, seed):
    """Return the output of `network`, sampled with `seed`, for `x`, scaled to mean square 1."""
    trial = Trial(np.random.SeedSequence(seed), len(x))
    state = ForwardState(network, trial, ScaledSignal.from_values(x[None]), FactorList((1, len(x))))
    simulate_layers(network.layers, state)
    return state.signal.unit


def test_correlation_through_normalized_blocks_matches_a_wide_network():
    branch = [iso.LayerNorm(), iso.Dense(None, "gelu", sigma_b=0.5, biases="uniform")]
    block = iso.Residual(branch, 0.7)
    network = iso.Network([block, block, iso.LayerNorm(), iso.Dense(None, "tanh", norm="rms")])
    first, orthogonal = iso.haar(500, 2, seed=0).T * math.sqrt(500)
    second = 0.3 * first + math.sqrt(1 - 0.3**2) * orthogonal
    products = [
        simulate_unit_output(network, first, seed) * simulate_unit_output(network, second, seed)
        for seed in range(3)
    ]
    assert iso.propagate(network, 0.3).correlation[-1] == approx(np.mean(products), abs=0.03)


def test_last_layer_agrees_with_predict():
    network = iso.mlp(widths=[90, 60, 60, 80, 30], activation="elu", dropout=0.1, readout=True)
    result, spectrum = iso.propagate(network), iso.predict(network)
    assert result.log_mean[-1] == approx(spectrum.log_mean)
    assert result.spread[-1] == approx(spectrum.spread)


@pytest.fixture(scope="module", params=POSITION_NETWORKS)
def position_network(request):
    return POSITION_NETWORKS[request.param]


@pytest.fixture(scope="module")
def position_propagation(position_network):
    return iso.propagate(position_network)


def simulate_statistics(network, seed):
    """Return the output mean square and similarity, mean of s^2 and entropies of `network`.

    The statistics come from one trial, sampled with `seed`.
    """
    trial = Trial(np.random.SeedSequence(seed), 256 / (network.input_width or 1))
    signal = sample_input(network, trial)
    jacobian = FactorList(signal.shape)
    state = ForwardState(network, trial, signal, jacobian)
    simulate_layers(network.layers, state)
    output = state.signal.to_values()
    tangents = jacobian.apply(trial.rng.choice([-1.0, 1.0], (*signal.shape, 2)))
    gram = output @ output.T / output.shape[1]
    mean_square = gram.diagonal().mean()
    similarity = gram[~np.eye(len(output), dtype=bool)].mean() / mean_square
    return mean_square, similarity, np.mean(tangents**2), *state.entropies


def test_statistics_over_positions_match_simulations(position_network, position_propagation):
    result = position_propagation
    gain = math.exp(result.log_mean[-1])
    entropies = result.entropy[~np.isnan(result.entropy)]
    predicted = np.r_[math.exp(result.log_power[-1]), result.similarity[-1], gain, entropies]
    samples = np.array([simulate_statistics(position_network, seed) for seed in range(12)])
    means = samples.mean(axis=0)
    standard_errors = samples.std(axis=0, ddof=1) / math.sqrt(len(samples))
    tolerances = np.maximum(0.03 * abs(means), 3 * standard_errors)
    assert (abs(predicted - means) < tolerances).all()
    assert abs(1.3 * gain - means[2]) > tolerances[2]  # a wrong gain would be rejected


def test_result_has_one_entry_for_each_layer_group(position_network, position_propagation):
    assert len(position_propagation.chi) == len(list(group_layers(position_network.layers)))


def test_backward_gain_equals_forward_gain(position_propagation):
    expected = position_propagation.log_mean[-1]
    assert position_propagation.log_gradient[0] == approx(expected, abs=1e-9)
