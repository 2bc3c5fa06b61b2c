"""`only=` and `exclude=` select the parameters that `init_` writes."""

import numpy as np
import pytest
from pytest import approx

import isometry as iso


@pytest.mark.parametrize(
    "options",
    [
        {"only": ["layers.2"]},
        {"only": "*.2.*"},
        {"exclude": ["layers.[01]"]},
        {"only": ["layers"], "exclude": ["layers.0", "layers.1.*"]},
    ],
)
def test_new_head_is_calibrated_on_unchanged_backbone(framework, options):
    model = framework.create_mlp([8, 16, 16, 4], framework.relu, readout=True)
    x = 30 * framework.sample_normal(16, 8)
    original_weights = [framework.get_weight(layer).copy() for layer in model.layers]
    report = framework.api.init_(model, x, seed=0, **options)
    weights = map(framework.get_weight, model.layers)
    assert list(map(np.array_equal, weights, original_weights, strict=True)) == [True, True, False]
    assert len(report.plan.skipped) == 4
    assert np.mean(framework.to_numpy(model(x)) ** 2) == approx(1, rel=1e-4)


def test_weight_tied_to_unselected_layer_is_kept(framework):
    model = framework.create_mlp([8] * 4, framework.relu, readout=True)
    first_layer, _, last_layer = model.layers
    weight_name = "weight" if hasattr(first_layer, "weight") else "kernel"
    setattr(last_layer, weight_name, getattr(first_layer, weight_name))
    expected = framework.get_weight(first_layer).copy()
    x = framework.sample_normal(16, 8)
    report = framework.api.init_(model, x, seed=0, only=["layers.[12]"])
    assert "shared" in report.plan.skipped[f"layers.0.{weight_name}"]
    np.testing.assert_array_equal(framework.get_weight(first_layer), expected)


def test_unmatched_path_is_rejected_with_suggestion(framework):
    model = framework.create_mlp([8, 16, 4], framework.relu)
    message = r"'layer.1' matches no parameter. Did you mean 'layers.1'"
    with pytest.raises(iso.InvalidInput, match=message):
        framework.api.init_(model, framework.sample_normal(16, 8), exclude=["layer.1"])


def test_module_in_place_of_path_is_rejected(framework):
    model = framework.create_mlp([8, 16, 4], framework.relu)
    with pytest.raises(iso.InvalidInput, match="paths or globs"):
        framework.api.init_(model, framework.sample_normal(16, 8), only=[model.layers[1]])
