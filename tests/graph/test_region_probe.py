import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from isometry.graph.adapter import ExecutionMode
from isometry.graph.blocks import NormBlock
from isometry.graph.parser import parse_graph
from isometry.graph.region_probe import create_region_probe
from isometry.jax.adapter import JaxAdapter
from isometry.torch.adapter import TorchAdapter

from support.tracing import parse_model, sample_input, trace_model

SHAPE = 12, 20, 24


def normalize_rows(x):
    rows = x.reshape(-1, x.shape[-1])
    return (rows * rows.square().mean(-1, keepdim=True).rsqrt()).reshape(x.shape)


class FixedSizeKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if x.shape != SHAPE:
            pytest.fail(f"a kernel would access memory out of bounds at shape {x.shape}")
        return x / 2


# Each function of an array of `SHAPE`, with the shape at which it is probed.
FUNCTIONS = {
    "fused layer norm": (nn.LayerNorm(24), (2, 2, 24)),
    "layer norm over two axes": (nn.LayerNorm((20, 24), elementwise_affine=False), (2, 20, 24)),
    "batch norm": (nn.BatchNorm1d(20), (12, 2, 24)),
    "group norm": (nn.GroupNorm(4, 20), (2, 20, 24)),
    "merged axes": (normalize_rows, (2, 2, 24)),
    "transposed reduction": (lambda x: (x.mT / x.mT.sum(-1, keepdim=True)).mT, (2, 20, 2)),
    "softmax over tokens": (lambda x: x.softmax(1), (2, 20, 24)),
    "slice": (lambda x: x[:, :10].repeat(1, 2, 1), SHAPE),
    "custom function": (FixedSizeKernel.apply, SHAPE),
}


@pytest.mark.parametrize(("function", "expected"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_only_independent_axes_are_shrunk(function, expected):
    graph = trace_model(function, sample_input(*SHAPE))
    assert create_region_probe(graph, graph.start, graph.outputs[0]).shape == expected


@pytest.mark.parametrize(
    "function", [function for function, _ in FUNCTIONS.values()], ids=FUNCTIONS
)
def test_a_probe_computes_the_leading_entries_of_the_function(function):
    x = sample_input(*SHAPE)
    with TorchAdapter(function, x, ExecutionMode.CURRENT) as adapter:
        graph = adapter.trace()
        probe = create_region_probe(graph, graph.start, graph.outputs[0])
        index = tuple(map(slice, probe.shape))
        actual = probe.evaluate(x[index].contiguous())
    expected = function(x)[index]
    if isinstance(function, nn.Module) and function.weight is not None:
        expected = expected + 1  # a probe sets the bias to 1
    torch.testing.assert_close(actual, expected.detach())


@pytest.mark.parametrize(
    ("norm", "expected"),
    [(nn.BatchNorm1d(20), 12 * 24), (nn.GroupNorm(4, 20), 5 * 24), (nn.LayerNorm(24), 24)],
)
def test_group_size_is_that_of_the_traced_shape(norm, expected):
    [block] = parse_model(norm, sample_input(*SHAPE)).get_blocks(NormBlock)
    assert block.group_size == expected


def test_a_large_jax_norm_is_matched_on_a_small_probe():
    def apply_norm(scale, x):
        centered = x - x.mean(-1, keepdims=True)
        return centered / jnp.sqrt((centered**2).mean(-1, keepdims=True) + 1e-6) * scale

    graph = JaxAdapter(np.ones(24, "float32"), np.ones(SHAPE, "float32"), apply_norm).trace()
    assert create_region_probe(graph, graph.start, graph.outputs[0]).shape == (2, 2, 24)
    assert parse_graph(graph).format_outline() == "Norm(over 24, centered, scale)"


def test_a_jax_function_with_a_custom_derivative_is_shrunk():
    softmax = jax.custom_jvp(lambda x: jax.nn.softmax(x))
    softmax.defjvp(lambda primals, tangents: jax.jvp(jax.nn.softmax, primals, tangents))
    graph = JaxAdapter({}, np.ones(SHAPE, "float32"), lambda _, x: softmax(x)).trace()
    assert create_region_probe(graph, graph.start, graph.outputs[0]).shape == (2, 2, 24)
    assert parse_graph(graph).format_outline() == "Softmax()"


def test_a_large_custom_activation_keeps_its_derivative():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x**2

        @staticmethod
        def backward(ctx, gradient):
            return 3 * gradient

    points = np.linspace(-1, 1, 6000)  # more than one probe holds
    with TorchAdapter(Square.apply, sample_input(*SHAPE), ExecutionMode.CURRENT) as adapter:
        values, derivatives = parse_graph(adapter.trace()).blocks[0].function(points)
    assert values == pytest.approx(points**2)
    assert derivatives == pytest.approx(3)
