"""Small PyTorch models, and their singular values by plain autograd as a reference."""

import copy

import torch
from torch import nn

import isometry.torch as isot


class FunctionalModel(nn.Module):
    """A module that returns `function(layers, *inputs)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(self.layers, *inputs)


class TwoLayerModel(nn.Module):
    """Two dense layers of width 8, with `transform` and then tanh between them."""

    def __init__(self, transform):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.second = nn.Linear(8, 8)
        self.transform = transform

    def forward(self, x):
        return self.second(self.transform(self.first(x)).tanh())


def build_mlp(depth, activation_class=nn.Tanh, width=16):
    return nn.Sequential(
        *(layer for _ in range(depth) for layer in (nn.Linear(width, width), activation_class()))
    )


def measure_singular_values(model, x):
    """Return the singular values from `isot.measure(model, x)`, in ascending order."""
    return isot.measure(model, x).singular_values.values


def compute_autograd_singular_values(function, x):
    """Return the singular values of autograd's Jacobian of `function` at `x`, ascending."""
    jacobian = torch.autograd.functional.jacobian(function, x).reshape(-1, x.numel())
    return torch.linalg.svdvals(jacobian.double()).flip(0).numpy()


def compute_float64_singular_values(model, x):
    """Return autograd's singular values at `x` for a float64 copy of `model` in evaluation mode."""
    return compute_autograd_singular_values(copy.deepcopy(model).double().eval(), x.double())


def assert_state_equal(model, expected_state):
    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0)
