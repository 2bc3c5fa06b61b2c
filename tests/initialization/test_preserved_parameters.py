"""`init_` keeps the initial values that a model's author chose on purpose, and no others."""

import pytest
import torch
from pytest import approx
from torch import nn

import isometry.torch as isot

from support.initialization import build_mlp, initialize_zoo_model
from support.zoo import ZOO_MODELS


@pytest.mark.parametrize("suffix", ["A_log", "dt_proj.bias"])
def test_time_constant_is_kept(suffix):
    name = f"backbone.layers.0.mixer.{suffix}"
    original_model, _ = ZOO_MODELS["mamba"].build_model()
    model, _, report = initialize_zoo_model("mamba")
    assert torch.equal(model.get_parameter(name), original_model.get_parameter(name))
    assert "time constant" in report.plan.skipped[name]


class ModulatedModel(nn.Module):
    """A model with one adaLN-Zero block, as in DiT."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(16, 16)
        self.branch = build_mlp(1, nn.GELU, width=16, output_count=16)
        self.modulation = nn.Linear(16, 48)
        self.head = nn.Linear(16, 16)
        for parameter in (*self.modulation.parameters(), *self.head.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, x, condition):
        x = self.stem(x)
        shift, scale, gate = self.modulation(condition).chunk(3, -1)
        modulated = nn.functional.layer_norm(x, [16]) * (1 + scale) + shift
        return self.head(x + gate * self.branch(modulated))


def test_zero_layers_with_gradient_are_kept():
    model = ModulatedModel()
    skipped = isot.init_(model, (torch.randn(8, 16), torch.randn(8, 16)), seed=0).plan.skipped
    assert {name.split(".")[0] for name in skipped} == {"modulation", "head"}
    assert not model.modulation.weight.any()


def test_zero_hidden_layers_are_reinitialized():
    model = build_mlp(3, nn.Tanh)
    for layer in model[2:-1:2]:
        nn.init.zeros_(layer.weight)
    assert isot.init_(model, torch.randn(8, 32), seed=0).plan.skipped == {}
    assert all(layer.weight.any() for layer in model[::2])


def test_small_head_is_kept():
    model = build_mlp(2, nn.Tanh)
    expected = nn.init.orthogonal_(model[-1].weight, 0.01).clone()
    assert "small" in isot.init_(model, torch.randn(8, 32), seed=0).plan.skipped["4.weight"]
    assert torch.equal(model[-1].weight, expected)


def test_small_head_is_reinitialized_if_every_layer_is_small():
    model = build_mlp(2, nn.Tanh)
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight, 0.01)
    isot.init_(model, x := torch.randn(8, 32), seed=0)
    assert model(x).square().mean().item() == approx(1, rel=1e-3)
