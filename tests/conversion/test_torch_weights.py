"""`describe` on PyTorch models with shared modules, or structured or trained weights."""

import pytest
import torch
from torch import nn

import isometry as iso
import isometry.torch as isot

from support.torch_reference import build_mlp


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


def test_each_call_of_shared_activation_is_a_layer():
    activation = nn.LeakyReLU(0.3)
    model = nn.Sequential(nn.Linear(64, 64), activation, nn.Linear(64, 64), activation)
    network = isot.describe(model, torch.randn(2, 64))
    assert network.depth == 2
    assert network.activation.name == "leaky_relu(0.3)"
    assert network.weights == "uniform"


def test_looks_linear_weights_are_rejected():
    model, x = build_mlp(3, nn.ReLU, 64), torch.randn(4, 64)
    isot.init_(model, x, seed=0)
    with pytest.raises(iso.UnsupportedModel, match="looks-linear"):
        isot.describe(model, x)


def test_identity_weight_is_rejected():
    model = build_mlp(3, nn.ReLU, 64)
    nn.init.eye_(model[0].weight)
    with pytest.raises(iso.UnsupportedModel, match="structured"):
        isot.describe(model, torch.randn(4, 64))


def test_briefly_trained_weights_are_rejected():
    model = build_mlp(10, width=128)
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=128**-0.5)
    x, targets = torch.randn(64, 128), torch.randn(64, 128).sign()
    isot.describe(model, x)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(20):
        optimizer.zero_grad()
        (model(x) - targets).square().mean().backward()
        optimizer.step()
    with pytest.raises(iso.UnsupportedModel, match="layers are not independent"):
        isot.describe(model, x)


def test_model_that_overflows_single_precision_is_described():
    model = build_mlp(4, nn.ReLU, 32)
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=1e11)
    network = isot.describe(model, torch.randn(2, 32))
    assert network.layers[0].sigma_w == pytest.approx(1e11 * 32**0.5, rel=0.1)


def test_nan_weight_is_rejected():
    model = build_mlp(2, nn.ReLU, 32)
    nn.init.constant_(model[2].weight, torch.nan)
    with pytest.raises(iso.UnsupportedModel, match="NaN first appears in layer '2'"):
        isot.describe(model, torch.randn(2, 32))


class StraightThroughTanh(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.tanh()

    @staticmethod
    def backward(context, gradient):
        return gradient


def test_surrogate_gradient_is_rejected():
    layer = nn.Linear(32, 32)
    with pytest.raises(iso.UnsupportedModel, match="surrogate gradient"):
        isot.describe(lambda x: StraightThroughTanh.apply(layer(x)), torch.randn(4, 32))
