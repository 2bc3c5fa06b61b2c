import numpy as np
import pytest

import isometry as iso
from isometry.linalg.backend import HOST_BACKEND
from isometry.simulation.factors import OperatorFactor, ResidualFactor
from isometry.simulation.jacobians import FactorList, StreamedJacobian
from isometry.simulation.rules import simulate_layers
from isometry.simulation.signal import ScaledSignal, evaluate_activation, evaluate_norm
from isometry.simulation.state import ForwardState
from isometry.simulation.trial import Trial, sample_weights

WIDTH = 6
SIGNAL = ScaledSignal.from_values(np.random.default_rng(0).standard_normal((1, WIDTH)))
FACTORS = {
    "diagonal": evaluate_activation(iso.activation("sin(2)"), SIGNAL)[1],
    "matrix": sample_weights("uniform", 4, WIDTH, 0.3, HOST_BACKEND),
    "wide rotation": sample_weights("orthogonal", 4, WIDTH, 0.3, HOST_BACKEND),
    "tall rotation": sample_weights("orthogonal", 9, WIDTH, 0.3, HOST_BACKEND),
    "low rank": evaluate_norm(iso.LayerNorm(0.5), SIGNAL)[1],
    "operator": OperatorFactor(lambda tangents: tangents.cumsum(axis=1), WIDTH),
    "residual": ResidualFactor(sample_weights("gaussian", WIDTH, WIDTH, 2.0, HOST_BACKEND), 0.7),
}
LAYERS = {
    "dense": iso.Dense(None, "tanh", sigma_b=0.3, norm=iso.RMSNorm(0.2)),
    "layer norm": iso.LayerNorm(0.3),
    "batch norm": iso.BatchNorm(0.3),
    "residual": iso.Residual([iso.Dropout(0.3), iso.Gated(sigma_b=0.2)], 0.7),
    "convolution": iso.Conv(None, "gelu", weights="gaussian", sigma_b=0.3),
    "attention": iso.Attention(3, causal=True, rotary=True, qk_norm=True, key_value_heads=1),
}


@pytest.mark.parametrize("name", FACTORS)
def test_streamed_factor_equals_its_action_on_tangents(name):
    jacobian = StreamedJacobian(None, HOST_BACKEND).create_branch(SIGNAL.shape)
    jacobian.append(FACTORS[name])
    [expected] = FACTORS[name].apply(np.eye(WIDTH)[None])
    np.testing.assert_allclose(jacobian.to_factor().to_numpy(), expected, atol=1e-14)


@pytest.mark.parametrize("name", LAYERS)
def test_jacobian_matches_finite_differences(name):
    layout = {"pixels": (8,)} if name == "convolution" else {"tokens": 8}
    network = iso.Network([LAYERS[name], iso.Dense()], input_width=WIDTH, **layout)
    x, direction = np.random.default_rng(1).standard_normal((2, 8, WIDTH))

    def simulate_at(values):
        trial = Trial(np.random.SeedSequence(0), width_scale=1)
        state = ForwardState(network, trial, ScaledSignal.from_values(values), FactorList(x.shape))
        simulate_layers(network.layers, state)
        return state

    step = 1e-5 * direction
    difference = simulate_at(x + step).signal.to_values() - simulate_at(x - step).signal.to_values()
    actual = simulate_at(x).jacobian.apply(direction[..., None])[..., 0]
    np.testing.assert_allclose(actual, difference / 2e-5, atol=1e-7)
