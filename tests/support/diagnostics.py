"""Small models for the tests of the diagnostic checks."""

import copy
import functools

import torch
from torch import nn

import isometry as iso
import isometry.torch as isot

SQUARE_MLP_WIDTH = 64


class ComposedModel(nn.ModuleList):
    """A module that computes `function(*submodules, x)`."""

    def __init__(self, function, *submodules):
        super().__init__(submodules)
        self.function = function

    def forward(self, x):
        return self.function(*self, x)


def create_mlp(depth, *layer_factories):
    """Return an MLP with `depth` hidden layers of width 32 and 5 outputs, and 64 examples.

    A module from each of `layer_factories` follows every hidden layer.
    """
    modules = []
    for _ in range(depth):
        modules += [nn.Linear(32, 32), *(create_layer() for create_layer in layer_factories)]
    return nn.Sequential(*modules, nn.Linear(32, 5)), torch.randn(64, 32)


def create_healthy_mlp(activation=nn.ReLU, seed=0):
    """Return a copy of a depth-4 MLP with `activation`, after `init_` with `seed`, and a batch."""
    return copy.deepcopy(_get_initialized_mlp(activation, seed))


@functools.cache
def _get_initialized_mlp(activation, seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model, x = create_mlp(4, activation)
    isot.init_(model, x, seed=seed)
    return model, x


def create_orthogonal_mlp(framework, activation, gains):
    """Return a square MLP of `framework` with `activation`, and Haar weights times `gains`."""
    model = framework.create_mlp([SQUARE_MLP_WIDTH] * (len(gains) + 1), activation)
    for layer, gain in zip(model.layers, gains, strict=True):
        framework.set_parameters(layer, gain * iso.haar(SQUARE_MLP_WIDTH, seed=framework.rng))
    return model


def apply_first_action(model, report):
    """Apply the action of the first finding in `report` to the PyTorch `model`, in place."""
    model.load_state_dict(report.findings[0].action.apply(model.state_dict()), strict=False)
