"""`init_` sets the effective weight of a parametrized layer."""

import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn.utils import parametrizations, prune

import isometry as iso
import isometry.torch as isot

from support.initialization import build_mlp, initialize_zoo_model

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
WEIGHT_NORMS = [parametrizations.weight_norm, nn.utils.weight_norm]


def build_convolutional_model():
    return nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 3))


@pytest.mark.parametrize("apply_weight_norm", WEIGHT_NORMS)
@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm_gives_weights_of_plain_model(apply_weight_norm, dim):
    plain_model = build_convolutional_model()
    normalized_model = build_convolutional_model()
    x = torch.randn(4, 4, 12)
    for layer in normalized_model[::2]:
        apply_weight_norm(layer, dim=dim)
    for model in (plain_model, normalized_model):
        assert isot.init_(model, x, seed=0).plan.skipped == {}
    for actual, expected in zip(normalized_model[::2], plain_model[::2], strict=True):
        torch.testing.assert_close(actual.weight, expected.weight, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("apply_weight_norm", WEIGHT_NORMS)
@pytest.mark.parametrize("dim", [0, 2])
def test_orthogonal_rejects_computed_weight_of_initialized_layer(apply_weight_norm, dim):
    layer = apply_weight_norm(nn.Conv1d(4, 8, 3), dim=dim)
    isot.init_(nn.Sequential(layer), torch.randn(4, 4, 12), seed=0)
    with pytest.raises(iso.InvalidInput, match="computed from parameters"):
        isot.orthogonal_(layer.weight)


@pytest.mark.parametrize("apply_norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_is_isometry_in_evaluation_mode(apply_norm):
    model = build_mlp(2, nn.Tanh)
    x = torch.randn(8, 32)
    apply_norm(model[2])
    isot.init_(model.eval(), x, seed=0)
    assert model(x).square().mean().item() == approx(1, rel=1e-3)
    assert torch.linalg.svdvals(model[2].weight).tolist() == approx([1] * 32, rel=1e-4)


@pytest.fixture(scope="module")
def constrained_run():
    """An initialized model with an orthogonal and a pruned layer, its input and its report."""
    torch.manual_seed(0)
    model = build_mlp(3, nn.Tanh)
    x = torch.randn(8, 32)
    parametrizations.orthogonal(model[2])
    prune.random_unstructured(model[4], "weight", 0.5)
    return model, x, isot.init_(model, x, seed=0)


def test_orthogonal_parametrization_is_skipped(constrained_run):
    _, _, report = constrained_run
    assert list(report.plan.skipped) == ["2.parametrizations.weight.original"]


def test_output_is_calibrated_after_constrained_layers(constrained_run):
    model, x, _ = constrained_run
    assert model(x).square().mean().item() == approx(1, rel=1e-3)


def test_pruning_mask_is_kept(constrained_run):
    model, _, _ = constrained_run
    assert (model[4].weight == 0).float().mean().item() == 0.5


def test_standardized_convolutions_are_initialized():
    _, _, report = initialize_zoo_model("bit")
    assert report.plan.skipped == {}
