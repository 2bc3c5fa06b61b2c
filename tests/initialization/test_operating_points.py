"""The operating points of activations give the Jacobian that the plan predicts."""

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn

import isometry as iso
import isometry.torch as isot

from support.initialization import build_mlp


def initialize_stack(framework, activation_name, has_biases):
    """Return the `init_` report and hidden stack spectrum of an MLP with `activation_name`.

    The MLP is built in `framework`, with biases if `has_biases`.
    """
    xp = framework.xp
    activation = {
        "tanh": xp.tanh,
        "relu": framework.relu,
        "gelu": framework.gelu,
        "mish": lambda x: x * xp.tanh(xp.log1p(xp.exp(x))),
        "lambda": lambda x: x / xp.sqrt(1 + x * x),
    }[activation_name]
    model = framework.create_mlp([40, *[96] * 12, 10], activation, readout=True, bias=has_biases)
    x = framework.sample_normal(4, 40)
    report = framework.api.init_(model, x, seed=0)

    def apply_hidden_stack(hidden):
        for layer in model.layers[1:-1]:
            hidden = layer(activation(hidden))
        return activation(hidden)

    first_output = framework.to_array(framework.to_numpy(model.layers[0](x)))
    return report, framework.api.measure(apply_hidden_stack, first_output)


@pytest.mark.slow_in_jax
@pytest.mark.parametrize("activation_name", ["tanh", "relu", "gelu", "mish", "lambda"])
@pytest.mark.parametrize("has_biases", [True, False])
def test_hidden_stack_matches_plan(framework, activation_name, has_biases):
    report, spectrum = initialize_stack(framework, activation_name, has_biases)
    assert report.verdict == "healthy"
    assert report.plan.skipped == {}
    assert spectrum.log_mean == approx(report.plan.log_mean, abs=0.25)
    assert spectrum.spread == approx(report.plan.spread, rel=0.2)
    needs_biases = activation_name not in ("relu", "gelu")
    is_bias_free = activation_name == "tanh" or (needs_biases and not has_biases)
    assert ("no biases" in report.plan.choices[0]) == is_bias_free


@pytest.mark.slow_in_jax
def test_looks_linear_model_is_linear_at_odd_widths(framework):
    model = framework.create_mlp([8, 33, 21, 48, 8], framework.gelu, readout=True)
    x = framework.sample_normal(5, 8)
    assert framework.api.init_(model, x, seed=0).verdict == "healthy"
    assert framework.to_numpy(model(-2 * x)) == approx(-2 * framework.to_numpy(model(x)), abs=1e-4)


@pytest.mark.slow_in_jax
def test_input_scale_affects_only_first_layer(framework):
    x = framework.sample_normal(8, 200)
    expected_variance = iso.critical("tanh", 3).sigma_w ** 2
    signals = []
    for scale in (1e-3, 255.0):
        model = framework.create_mlp([200, 32, 128, 128, 5], framework.xp.tanh, readout=True)
        report = framework.api.init_(model, scale * x, seed=0, method="critical")
        signals.append([layer.signal for layer in report.layers])
        for layer in model.layers[1:3]:
            weight = framework.get_weight(layer)
            assert np.mean(weight**2) * weight.shape[1] == approx(expected_variance, rel=1e-5)
    assert signals[0] == approx(signals[1], rel=1e-4)
    assert signals[0][-1] == approx(1, rel=1e-4)


def test_gain_compensates_for_dropout_in_evaluation_mode():
    model = build_mlp(20, nn.ReLU, nn.Dropout, width=128).eval()
    isot.init_(model, x := torch.randn(64, 128), seed=0)
    assert not any(module.training for module in model.modules())
    assert 0.5 < model.train()(x).square().mean() < 2


def test_gain_accepts_callables(framework):
    assert framework.api.gain(framework.relu) == approx(2**0.5)
    assert framework.api.gain(lambda x: 3 * x * x) == approx(1 / 27**0.5)


def test_gain_depends_on_variance(framework):
    assert framework.api.gain("sin", 2.0) == approx((4 / (1 - np.exp(-4))) ** 0.5)
