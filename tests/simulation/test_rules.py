import math
from functools import cache

import numpy as np
import pytest
from scipy import special

import isometry as iso
from isometry import Dense, Dropout, LayerNorm, Network, Residual, RMSNorm
from isometry.network.layers import LAYER_TYPES, Layer
from isometry.simulation.rules import simulate_layer

TANH = Dense(None, "tanh", sigma_b=0.3)
NETWORKS = {
    "unequal widths": iso.mlp(widths=[200, 400, 100, 300, 150], activation="silu", sigma_w=1.5),
    "mixed": Network(
        [TANH, Dense(None, "relu6", weights="uniform", sigma_w=4), Dense(None, "sin(2)")]
    ),
    "readout": iso.mlp(
        widths=[200, 200, 80], activation="mish", weights="rademacher", readout=True
    ),
    "biases": iso.mlp(2, "hardswish", sigma_b=2.0, biases="rademacher"),
    "dropout": Network([Dropout(0.1), TANH, Dropout(0.3), Dense(None, "relu"), Dropout(0.2)]),
    "norms": Network(
        [Dense(None, "softplus"), LayerNorm(), Dense(None, "elu(2)", norm="layer"), RMSNorm()],
        input_variance=9.0,
    ),
    "singular values": Network(
        [Dense(120, "arctan", singular_values=[0, 1, 1, 2, 5]), TANH], input_width=200
    ),
    "residual": iso.mlp(6, "relu", residual=0.5),
    "multilayer branches": Network(
        [Residual([LayerNorm(), Dense(400, "gelu", sigma_w=2), Dropout(0.2), Dense(200)], 0.8)] * 3,
        input_width=200,
    ),
    "nested blocks": Network([Residual([TANH, Residual(Dense(None, "softsign"), 0.7)], 1.5)] * 2),
    "custom activation": iso.mlp(3, lambda x: x + np.sin(x) / 2),
}


@cache
def predict_network(name):
    return iso.predict(NETWORKS[name])


def test_every_layer_type_has_a_rule():
    fallback = simulate_layer.dispatch(Layer)
    for layer_type in LAYER_TYPES.values():
        assert simulate_layer.dispatch(layer_type) is not fallback, layer_type


@pytest.mark.parametrize("name", NETWORKS)
def test_simulation_agrees_with_prediction(name):
    network = NETWORKS[name]
    sample = iso.simulate(network, 200, trials=6, seed=0)
    comparison = iso.compare(predict_network(name), sample)
    assert comparison.consistent, comparison.note
    assert comparison.ks < 0.04
    deeper_network = Network(
        [*network.layers, Dense(None, "tanh", sigma_w=0.7)],
        input_width=network.input_width,
        input_variance=network.input_variance,
    )
    assert not iso.compare(iso.predict(deeper_network), sample).consistent


@pytest.mark.parametrize("name", ["unequal widths", "mixed", "multilayer branches"])
def test_pytorch_simulation_agrees_with_prediction(name):
    pytest.importorskip("torch")
    sample = iso.simulate(NETWORKS[name], 200, trials=4, seed=0, device="cpu")
    assert iso.compare(predict_network(name), sample).consistent


def test_repeated_singular_values_form_exact_atoms():
    network = iso.mlp(3, "hard_tanh", sigma_w=1.1, input_variance=0.3)
    sample = iso.simulate(network, 100, trials=2, seed=0)
    assert list(sample.singular_values.atoms) == [0.0, pytest.approx(1.1**3, rel=1e-13)]


def test_bottleneck_gives_exact_zeros():
    sample = iso.simulate(iso.mlp(widths=[40, 10, 40, 40]), seed=0)
    assert sample.log_singular_values.atoms == {-math.inf: 0.75}


def test_deep_gaussian_network_has_the_known_lyapunov_exponents():
    [log_values] = iso.simulate(iso.mlp(2000, "linear", weights="gaussian"), 6, seed=0).trials
    expected = (special.digamma(np.arange(1, 7) / 2) + math.log(2 / 6)) / 2
    np.testing.assert_allclose(log_values / 2000, expected, atol=0.06)
    assert log_values[0] < -1000 * math.log(10)
