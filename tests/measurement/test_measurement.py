"""The options of `measure`, the mode that it runs a model in, and its errors."""

import math

import numpy as np
import pytest
from pytest import approx

import isometry as iso


@pytest.fixture
def token_model(framework):
    """An embedding and two linear layers, with a batch of three token ids."""

    def forward(layers, token_ids):
        return {"logits": layers[2](framework.xp.tanh(layers[1](layers[0](token_ids))))}

    model = framework.create_model(
        forward,
        framework.create_embedding(11, 6),
        framework.create_linear(6, 9),
        framework.create_linear(9, 4),
    )
    return model, framework.to_array(np.array([[3, 7, 1]]))


def test_jacobian_of_token_ids_starts_at_the_embedding(framework, token_model):
    assert len(framework.api.measure(*token_model).singular_values.values) == 12


@pytest.mark.parametrize("between", [("layers.1", "layers.1"), ("layers.0", "layers.1")])
def test_between_selects_the_layers(framework, token_model, between):
    model, token_ids = token_model
    spectrum = framework.api.measure(model, token_ids, between=between)
    expected = np.sort(np.repeat(np.linalg.svdvals(framework.get_weight(model.layers[1])), 3))
    assert spectrum.singular_values.values == approx(expected, rel=1e-4)


def test_unknown_module_in_between_gets_a_suggestion(framework, token_model):
    with pytest.raises(iso.InvalidInput, match="Did you mean"):
        framework.api.measure(*token_model, between=("layer.1", "layers.2"))


@pytest.fixture
def training_model(framework):
    """A new BatchNorm followed by dropout, both in training mode, with a batch."""
    model = framework.create_model(
        lambda layers, x: layers[1](layers[0](x)),
        framework.create_batch_norm(5),
        framework.create_dropout(0.5),
    )
    return model, 30 * framework.sample_normal(6, 5)


def test_new_batch_norm_uses_constant_batch_statistics(framework, training_model):
    model, x = training_model
    spectrum = framework.api.measure(model, x)
    expected = np.sort(np.repeat(1 / framework.to_numpy(x).std(axis=0), 6))
    assert spectrum.singular_values.values == approx(expected, rel=1e-4)
    assert "evaluation mode" in spectrum.notes[0]
    assert "batch's statistics" in spectrum.notes[1]


def test_model_is_not_modified(framework, training_model):
    model, x = training_model
    initial_state = framework.copy_state(model)
    framework.api.measure(model, x)
    np.testing.assert_equal(framework.copy_state(model), initial_state)
    assert (framework.to_numpy(model(x)) == 0).any()  # dropout is still active


@pytest.mark.parametrize(
    ("value", "message"), [(math.nan, "NaN.*layers.2"), (1e38, "overflow.*layers.2")]
)
def test_error_names_the_first_non_finite_layer(framework, value, message):
    model = framework.create_mlp([6] * 6, framework.gelu)
    framework.set_parameters(model.layers[1], np.eye(6), 10.0)
    framework.set_parameters(model.layers[2], np.full((6, 6), value))
    with pytest.raises(iso.UnsupportedModel, match=message):
        framework.api.measure(model, framework.sample_normal(2, 6))


@pytest.mark.parametrize(
    ("shape", "options", "error_type", "message"),
    [
        ((6,), {}, iso.InvalidInput, "batch axis"),
        ((2, 7), {}, iso.UnsupportedModel, "failed on x"),
        ((2, 6), {"tolerance": 0}, iso.InvalidInput, "tolerance"),
    ],
)
def test_invalid_argument_is_rejected(framework, shape, options, error_type, message):
    model = framework.create_mlp([6, 6], framework.relu)
    with pytest.raises(error_type, match=message):
        framework.api.measure(model, framework.sample_normal(*shape), **options)
