import pytest
import torch
from pytest import approx
from torch import nn

from isometry.graph.blocks import ScaleBlock
from isometry.graph.tree import find_scaling_blocks

from support.tracing import FunctionModule, parse_model, sample_input


@pytest.fixture(scope="module")
def tree():
    """The tree of a language model with one residual block, a tied head and a logit soft cap."""

    def forward(module, token_ids):
        x = module.embedding(token_ids)
        x = x + module.mlp(x)
        return 30 * (module.head(module.norm(x)) / 30).tanh()

    model = FunctionModule(
        forward,
        embedding=nn.Embedding(20, 8),
        mlp=nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)),
        norm=nn.LayerNorm(8),
        head=nn.Linear(8, 20, bias=False),
    )
    model.head.weight = model.embedding.weight
    return parse_model(model, torch.arange(10).reshape(2, 5))


def test_each_trunk_layer_starts_a_group(tree):
    names = [group.name for group in tree.layer_groups[0]]
    assert names == ["embedding", "mlp.0", "norm", "head"]


def test_the_input_embedding_is_the_lookup_of_the_token_ids(tree):
    assert tree.input_embedding.name == "embedding"


def test_the_logits_of_a_head_include_its_soft_cap(tree):
    assert {head.name: logits for head, logits in tree.heads.items()} == {
        "head": tree.graph.outputs[0]
    }


def test_a_tied_weight_has_two_uses(tree):
    assert tree.count_weight_uses(tree.input_embedding) == 2


def test_the_last_layer_of_a_branch_sets_its_scale(tree):
    [(branch, _)] = tree.trunk[1].residual_branches
    assert [block.name for block in find_scaling_blocks(branch)] == ["mlp.2"]


def test_the_dropout_scale_is_the_inverse_keep_probability():
    tree = parse_model(nn.Dropout(0.2), sample_input(4, 8))
    [dropout] = tree.get_blocks(ScaleBlock)
    assert tree.measure_dropout_scale(dropout) == approx(1.25)
