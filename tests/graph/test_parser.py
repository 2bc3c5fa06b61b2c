from hypothesis import given, settings, strategies as st
from torch import nn

import isometry.torch as isot
from isometry.graph.blocks import AffineBlock, SumBlock, find_weight_layers

from support.tracing import FunctionModule, parse_model, sample_input

WIDTH = 16
INPUT = sample_input(4, 6, WIDTH)
# For each layer, the indices of the earlier outputs that it reads, modulo their number.
CONNECTIONS = st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=3), min_size=1, max_size=8)


def create_linear_layers(count):
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count))


def test_a_transformer_layer_is_two_residual_blocks():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, batch_first=True, norm_first=True)
    assert parse_model(layer, INPUT).format_outline().splitlines() == [
        "Sum(1, 1)",
        "  -",
        "  - Norm(over 16, centered, scale, shift)",
        "    Attention(0.3536 x 8 products, 6 keys)",
        *["      - Affine(16 -> 16, bias)"] * 3,
        "    Affine(16 -> 16, bias)",
        "Sum(1, 1)",
        "  -",
        "  - Norm(over 16, centered, scale, shift)",
        "    Affine(16 -> 32, bias)",
        "    Activation(0, 1)",
        "    Affine(32 -> 16, bias)",
    ]


def test_a_residual_block_keeps_its_branch_if_another_join_reads_its_input():
    def forward(module, x):
        layers = module.layers
        inner = layers[0](x)
        outer = x + layers[1](inner)
        return outer * layers[4](inner + layers[3](layers[2](inner) * inner))

    tree = parse_model(FunctionModule(forward, layers=create_linear_layers(5)), INPUT)
    branch = tree.get_blocks(SumBlock)[1].branches[1]
    assert [layer.name for layer in find_weight_layers(branch)] == ["layers.2", "layers.3"]


@settings(max_examples=25)
@given(CONNECTIONS)
def test_any_acyclic_model_has_each_layer_exactly_once(connections):
    """Each layer reads a sum of earlier outputs, so most graphs are not series-parallel."""

    def forward(module, x):
        outputs = [x]
        for layer, indices in zip(module.layers, connections, strict=True):
            terms = (outputs[index % len(outputs)] for index in indices)
            outputs.append(layer(sum(terms, outputs[-1])).tanh())
        return outputs[-1]

    model = FunctionModule(forward, layers=create_linear_layers(len(connections)))
    assert len(parse_model(model, INPUT).get_blocks(AffineBlock)) == len(connections)
    assert isot.init_(model, INPUT, seed=0).plan.skipped == {}
