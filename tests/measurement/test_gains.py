"""The estimates of gains and spreads, against exact Jacobians."""

import math

import pytest
import torch
from pytest import approx
from torch import nn

import isometry.torch as isot

WIDTH = 16
TOKEN_COUNT = 24


def compute_exact_moments(function, x):
    """Return the log mean eigenvalue of J J^T and the spread of s^2, for `function` at `x`."""
    jacobian = torch.autograd.functional.jacobian(function, x, vectorize=True)
    jacobian = jacobian.reshape(-1, x.numel()).double()
    is_tall = len(jacobian) > x.numel()
    gram = jacobian.T @ jacobian if is_tall else jacobian @ jacobian.T
    spread = len(gram) * gram.square().sum() / gram.trace() ** 2 - 1
    return math.log(gram.trace() / len(jacobian)), float(spread)


class ResidualAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.inputs = nn.Linear(WIDTH, 3 * WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        queries, keys, values = self.inputs(self.norm(x)).chunk(3, dim=-1)
        weights = torch.softmax(queries @ keys.mT, dim=-1)
        return x + 3 * self.output(weights @ values)


@pytest.fixture(scope="module")
def case():
    """The groups of a small transformer, the input of each, and its report."""
    torch.manual_seed(0)
    groups = nn.Sequential(
        nn.Linear(WIDTH, WIDTH),
        ResidualAttention(),
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, 3 * WIDTH),
    )
    x = torch.randn(1, TOKEN_COUNT, WIDTH)
    inputs = [groups[:index](x).detach() for index in range(len(groups))]
    return groups, inputs, isot.diagnose(groups, x)


@pytest.mark.parametrize("index", range(5))
def test_spread_of_each_group_is_accurate(case, index):
    groups, inputs, report = case
    _, spread = compute_exact_moments(groups[index], inputs[index])
    assert report.layers[index].spread == approx(spread, rel=0.1)


@pytest.mark.parametrize("index", [0, -1], ids=["first layer", "expanding head"])
def test_gain_outside_the_stack_is_accurate(case, index):
    groups, inputs, report = case
    log_mean, _ = compute_exact_moments(groups[index], inputs[index])
    assert report.layers[index].log_gain == approx(log_mean, abs=0.05)


def test_moments_of_the_stack_are_accurate(case):
    groups, inputs, report = case
    log_mean, spread = compute_exact_moments(groups[1:-1], inputs[1])
    assert report.log_mean == approx(log_mean, abs=0.1)
    assert report.spread == approx(spread, rel=0.1)


def test_gain_of_the_stack_may_leave_the_range_of_the_dtype():
    layers = [nn.Linear(4, 4) for _ in range(6)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, gain=1e-15)
    report = isot.diagnose(nn.Sequential(*layers), torch.randn(2, 4))
    assert report.log_mean == approx(4 * math.log(1e-30))


class DoubledGradient(torch.autograd.Function):
    """The identity, with a backward pass that is not its derivative and cannot be transposed."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient.detach()


def test_backward_pass_without_a_transpose_has_no_spread():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model[1].register_forward_hook(lambda _, __, output: DoubledGradient.apply(output))
    report = isot.diagnose(model, torch.randn(2, 4))
    assert math.isfinite(report.log_mean)
    assert math.isnan(report.spread)
