"""The whole of `init_`: its arguments, its determinism and its report, in both frameworks."""

import math
from functools import cache, partial

import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from torch import nn

import isometry as iso
import isometry.torch as isot
from isometry.initialization.config import InitConfig
from isometry.initialization.initialization import InitOptions

from support.initialization import build_mlp
from support.zoo import ZOO_MODELS, call_model

CALL_ORDER = (1, 3, 2, 0)  # of five layers, so the last is unused


@cache
def initialize_reordered_model(framework_type):
    """Return a `framework_type` model with `CALL_ORDER`, its large input and its `init_` report."""
    framework = framework_type()

    def forward(layers, x):
        for index in CALL_ORDER[:-1]:
            x = framework.xp.tanh(layers[index](x))
        return layers[CALL_ORDER[-1]](x)

    model = framework.create_model(forward, *(framework.create_linear(16, 16) for _ in range(5)))
    x = 100 * framework.sample_normal(4, 16)
    return model, x, framework.api.init_(model, x, seed=1)


def test_report_lists_layers_in_call_order(framework):
    _, _, report = initialize_reordered_model(type(framework))
    assert [layer.name for layer in report.layers] == [f"layers.{index}" for index in CALL_ORDER]


def test_first_called_layer_is_scaled_to_input(framework):
    model, _, _ = initialize_reordered_model(type(framework))
    assert np.linalg.norm(framework.get_weight(model.layers[1]), 2) < 0.02


def test_layers_of_one_shape_get_different_weights(framework):
    model, _, _ = initialize_reordered_model(type(framework))
    assert not np.allclose(*(framework.get_weight(layer) for layer in model.layers[2:4]))


def test_unused_layer_is_skipped(framework):
    _, _, report = initialize_reordered_model(type(framework))
    assert [name.rpartition(".")[0] for name in report.plan.skipped] == ["layers.4"] * 2


def test_same_seed_gives_same_weights(framework):
    model, x, _ = initialize_reordered_model(type(framework))
    expected = framework.copy_state(model)
    framework.api.init_(model, x, seed=1)
    np.testing.assert_equal(framework.copy_state(model), expected)


def test_dry_run_matches_real_run_without_writing(framework):
    model = framework.create_mlp([8, 16, 16, 4], framework.relu, readout=True)
    x = framework.sample_normal(16, 8)
    expected_state = framework.copy_state(model)
    dry_report = framework.api.init_(model, x, seed=0, dry_run=True)
    np.testing.assert_equal(framework.copy_state(model), expected_state)
    assert dry_report.to_json() == framework.api.init_(model, x, seed=0).to_json()


@pytest.mark.parametrize(
    ("input_scale", "method", "error", "message"),
    [
        (1, "looks_linear", iso.NoCriticalPoint, "looks-linear"),
        (0, "auto", iso.InvalidInput, "not all zero"),
        (1, "auto", ZeroDivisionError, "division by zero"),
    ],
)
def test_error_leaves_model_unchanged(framework, monkeypatch, input_scale, method, error, message):
    monkeypatch.setattr("isometry.initialization.acceptance.diagnose_tree", lambda *_: 1 / 0)
    model = framework.create_mlp([8] * 5, framework.xp.tanh)
    expected = framework.copy_state(model)
    with pytest.raises(error, match=message):
        framework.api.init_(model, input_scale * framework.sample_normal(4, 8), method=method)
    np.testing.assert_equal(framework.copy_state(model), expected)


@pytest.mark.slow_in_jax
def test_learning_rate_is_inversely_proportional_to_depth(framework):
    x = framework.sample_normal(16, 32)
    products = []
    for depth in (4, 40):
        model = framework.create_mlp([32] * depth + [4], framework.xp.tanh, readout=True)
        products.append(framework.api.init_(model, x, seed=0).learning_rate * depth)
    assert 1 / 2 < products[0] / products[1] < 2


def test_rules_read_settings_from_config(monkeypatch):
    config = InitConfig(logit_mean_square=0.25, head_norm_scale=2.0)
    monkeypatch.setattr(isot, "InitOptions", partial(InitOptions, config=config))
    model = build_mlp(1, nn.Tanh, partial(nn.LayerNorm, 32))
    isot.init_(model, x := torch.randn(8, 32), seed=0)
    assert model(x).square().mean().item() == approx(config.logit_mean_square, rel=1e-3)
    assert (model[2].weight == config.head_norm_scale).all()


def build_layerdrop_model():
    config = transformers.OPTConfig(
        vocab_size=50, hidden_size=16, ffn_dim=32, num_attention_heads=2, layerdrop=0.5
    )
    return transformers.OPTForCausalLM(config)


def test_layer_that_layerdrop_skips_is_initialized():
    model = build_layerdrop_model()
    assert isot.init_(model, torch.randint(2, 50, (4, 8)), seed=0).plan.skipped == {}
    assert all(module.training for module in model.modules())


def build_uninitialized_llama(buffer_value):
    """Return a Llama as `to_empty` leaves it, a valid rotary embedding for it, and its input.

    The parameters are NaN, and the `inv_freq` buffer is filled with `buffer_value`.
    """
    reference, x = ZOO_MODELS["llama"].build_model()
    with torch.device("meta"):
        model = type(reference)(reference.config)
    model.to_empty(device="cpu").model.rotary_emb.inv_freq.fill_(buffer_value)
    for parameter in model.parameters():
        nn.init.constant_(parameter, math.nan)
    return model, reference.model.rotary_emb, x


@pytest.mark.parametrize("buffer_value", [0.0, 1e-42, -0.3, math.nan])
def test_uninitialized_buffer_is_named(buffer_value):
    model, _, x = build_uninitialized_llama(buffer_value)
    with pytest.raises(iso.UnsupportedModel, match=r"buffer 'model\.rotary_emb\.inv_freq'"):
        isot.init_(model, x, seed=0)


def test_model_from_meta_device_is_initialized_once_buffer_is_set():
    model, rotary_embedding, x = build_uninitialized_llama(math.nan)
    with pytest.raises(iso.UnsupportedModel):
        isot.init_(model, x, seed=0)
    model.model.rotary_emb = rotary_embedding
    isot.init_(model, x, seed=0)
    assert call_model(model, x).logits.std().item() == approx(0.84, abs=0.05)
