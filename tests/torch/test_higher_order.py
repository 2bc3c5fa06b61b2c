"""A model with a higher-order operator has the Jacobian of its plain equivalent."""

import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn.attention import flex_attention as flex_module

from support.torch_reference import (
    FunctionalModel,
    compute_autograd_singular_values,
    measure_singular_values,
)

TOKEN_COUNT = 4


def assert_jacobians_match(function, plain_function):
    layers = [nn.Linear(TOKEN_COUNT, TOKEN_COUNT) for _ in range(2)]
    x = torch.randn(1, 1, TOKEN_COUNT, TOKEN_COUNT)
    expected = compute_autograd_singular_values(FunctionalModel(plain_function, *layers), x)
    actual = measure_singular_values(FunctionalModel(function, *layers), x)
    assert actual == approx(expected, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(("sign", "branch_index"), [(1, 0), (-1, 1)])
def test_cond_matches_selected_branch(sign, branch_index):
    assert_jacobians_match(
        lambda layers, x: torch.cond(sign * x.norm() > 0, layers[0], layers[1], (x,)),
        lambda layers, x: layers[branch_index](x),
    )


def test_while_loop_matches_unrolled_loop():
    def run_loop(layers, x):
        return torch.while_loop(
            lambda step, _: step < 2,
            lambda step, hidden: (step + 1, hidden + layers[0](hidden)),
            (torch.tensor(0), x),
        )[1]

    def run_unrolled_loop(layers, x):
        hidden = x + layers[0](x)
        return hidden + layers[0](hidden)

    assert_jacobians_match(run_loop, run_unrolled_loop)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_with_learned_bias_matches_plain_attention():
    def compute_flex_attention(layers, x):
        block_mask = flex_module.create_block_mask(
            lambda batch, head, row, column: row >= column, 1, 1, TOKEN_COUNT, TOKEN_COUNT, "cpu"
        )

        def add_bias(score, batch, head, row, column):
            return score + layers[1].weight[row, column]

        return x + flex_module.flex_attention(layers[0](x), x, x, add_bias, block_mask)

    def compute_plain_attention(layers, x):
        scores = layers[0](x) @ x.mT / TOKEN_COUNT**0.5 + layers[1].weight
        return x + (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1) @ x

    assert_jacobians_match(compute_flex_attention, compute_plain_attention)
