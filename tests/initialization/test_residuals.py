"""Residual branches are scaled to a total spread that independent measurements confirm."""

import pytest
import torch
from pytest import approx
from torch import nn

import isometry.torch as isot

from support.initialization import build_mlp


@pytest.mark.slow_in_jax
@pytest.mark.parametrize("spread", [0.5, 2.0])
def test_branches_reach_requested_spread(framework, spread):
    def forward(layers, x):
        for norm, up, down in zip(layers[::3], layers[1::3], layers[2::3], strict=True):
            x = x + down(framework.relu(up(norm(x))))
        return x

    layers = []
    for _ in range(12):
        layers.append(framework.create_layer_norm(48))
        layers += [framework.create_linear(48, 96), framework.create_linear(96, 48)]
    model = framework.create_model(forward, *layers)
    x = framework.sample_normal(4, 48)
    plan = framework.api.init_(model, x, seed=0, spread=spread).plan
    spectrum = framework.api.measure(model, x)
    assert plan.spread == approx(spread)
    assert spectrum.spread == approx(spread, rel=0.2)
    assert spectrum.log_mean == approx(plan.log_mean, rel=0.2)


class ResidualSum(nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return x + sum(branch(x) for branch in self.branches)


def build_one_signed_branches():
    return [nn.Sequential(nn.Linear(64, 64), nn.ReLU())]


def build_parallel_branches():
    return [build_mlp(1, nn.GELU, width=64, output_count=64) for _ in range(2)]


@pytest.mark.parametrize(
    ("depth", "build_branches"), [(100, build_one_signed_branches), (24, build_parallel_branches)]
)
def test_planned_spread_matches_autograd(depth, build_branches):
    model = nn.Sequential(*(ResidualSum(build_branches()) for _ in range(depth)))
    x = torch.randn(16, 64)
    plan = isot.init_(model, x, seed=0).plan
    eigenvalues = torch.linalg.svdvals(torch.func.jacrev(model)(x[0])).detach().square()
    assert (eigenvalues.var() / eigenvalues.mean() ** 2).item() == approx(plan.spread, abs=0.25)
