import numpy as np
import pytest
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from isometry.graph.blocks import AffineBlock

from support.tracing import FunctionModule, parse_model, sample_input


def test_a_transposed_convolution_is_read_in_the_canonical_layout():
    layer = nn.ConvTranspose1d(3, 5, 2)
    tree = parse_model(layer, sample_input(2, 3, 7))
    [block] = tree.blocks
    layout = block.weight.compute_layout(block.weight.find_parameter(tree.prober), tree.prober)
    weight = layer.weight.detach().numpy()
    assert np.array_equal(layout.read_values(weight.ravel()), weight.swapaxes(0, 1)[None])


def test_a_computed_weight_has_no_parameter():
    tree = parse_model(weight_norm(nn.Linear(8, 4)), sample_input(2, 8))
    [block] = tree.blocks
    assert block.weight.find_parameter(tree.prober) is None


@pytest.mark.parametrize(
    ("rearrange", "expected"),
    [
        (lambda y: y.reshape(2, 2, 2, 2).transpose(1, 2), [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (lambda y: y.roll(1, -1).reshape(2, 2, 4), [[0, 1, 2, 7], [3, 4, 5, 6]]),
    ],
    ids=["interleaved", "rolled"],
)
def test_each_part_of_a_fused_layer_reads_its_own_units(rearrange, expected):
    def multiply_parts(module, x):
        parts = rearrange(module.layer(x))
        return parts[:, 0] * parts[:, 1]

    layer = nn.Linear(3, 8)
    tree = parse_model(FunctionModule(multiply_parts, layer=layer), sample_input(2, 3))
    for block, units in zip(tree.get_blocks(AffineBlock), expected, strict=True):
        layout = block.weight.compute_layout(block.weight.find_parameter(tree.prober), tree.prober)
        assert layout.read_values(layer.weight)[0, ..., 0].equal(layer.weight[units])
