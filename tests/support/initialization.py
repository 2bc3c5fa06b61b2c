"""Models and checks that the tests of `init_` share."""

from functools import cache

import torch
from torch import nn

import isometry.torch as isot

from support.zoo import ZOO_MODELS


def build_mlp(depth, *layer_factories, width=32, output_count=5):
    """Return `depth` dense layers of size `width`, and a head with `output_count` outputs.

    One module from each of `layer_factories` follows every hidden layer.
    """
    modules = []
    for _ in range(depth):
        modules += [nn.Linear(width, width), *(factory() for factory in layer_factories)]
    return nn.Sequential(*modules, nn.Linear(width, output_count))


@cache
def initialize_zoo_model(name):
    """Return the initialized zoo model `name`, its input and its report. Do not modify them."""
    model, x = ZOO_MODELS[name].build_model()
    return model, x, isot.init_(model, x, seed=0)


def has_state(model, state):
    """Return whether the state dict of `model` equals `state` exactly."""
    return all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
