"""Small PyTorch models that are defined by a function, and their graphs and block trees."""

import torch
from torch import nn

from isometry.graph.adapter import ExecutionMode
from isometry.graph.parser import parse_graph
from isometry.torch.adapter import TorchAdapter


class FunctionModule(nn.Module):
    """A module that computes `function(module, x)`. Tensor `attributes` become parameters."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, nn.Parameter(value) if torch.is_tensor(value) else value)

    def forward(self, x):
        return self.function(self, x)


def sample_input(*shape):
    """Return a standard normal tensor of `shape` from a fixed seed."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def trace_model(model, x):
    """Return the graph of `model` on `x`. The model must not write to its own tensors."""
    with TorchAdapter(model, x, ExecutionMode.CURRENT) as adapter:
        return adapter.trace()


def parse_model(model, x):
    """Return the block tree of `model` on `x`."""
    with TorchAdapter(model, x, ExecutionMode.CURRENT) as adapter:
        return parse_graph(adapter.trace())
