"""A fused attention call is one node, and no call of the library creates tokens x tokens."""

import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode

import isometry as iso
import isometry.torch as isot
from isometry.graph.primitives import Attend
from isometry.graph.replay import Replay
from isometry.graph.subgraph import create_model_subgraph
from isometry.measurement.jacobian import JacobianOperator, compute_required_values
from isometry.torch.arguments import iterate_tensors

from support.attention import (
    CAUSAL_MASK,
    TOKEN_COUNT,
    CustomKernel,
    sample_input,
    trace_function,
    use_small_blocks,
)

WIDTH = 8
LONG_TOKEN_COUNT = 256


def count_attention_nodes(graph):
    return sum(isinstance(node.primitive, Attend) for node in graph.nodes)


def compute_attention(x, **options):
    return F.scaled_dot_product_attention(*x.unbind(1), **options)


def test_transformer_layer_has_one_attention_node():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
    with trace_function(layer, sample_input((2, 5, WIDTH))) as graph:
        assert count_attention_nodes(graph) == 1


def test_attention_is_not_a_custom_derivative():
    with trace_function(compute_attention, sample_input()) as graph:
        assert not graph.backend.has_custom_derivatives


def test_mask_subclass_is_fused():
    mask = causal_lower_right(3, TOKEN_COUNT)

    def compute_masked_attention(x):
        query, key, value = x.unbind(1)
        return F.scaled_dot_product_attention(query[..., -3:, :], key, value, mask)

    x = sample_input()
    with trace_function(compute_masked_attention, x) as graph:
        assert count_attention_nodes(graph) == 1
        [output] = Replay(graph).evaluate(graph.outputs)
    torch.testing.assert_close(output, compute_attention(x, is_causal=True)[..., -3:, :])


def test_model_autocast_applies_to_attention():
    with trace_function(torch.autocast("cpu")(compute_attention), sample_input()) as graph:
        assert graph.outputs[0].dtype_info.dtype == torch.bfloat16


def test_invalid_arguments_raise_the_error_of_pytorch():
    with pytest.raises(iso.UnsupportedModel, match="should not be set when is_causal"):
        isot.measure(
            lambda x: compute_attention(x, attn_mask=CAUSAL_MASK, is_causal=True), sample_input()
        )


def test_dropout_mask_depends_on_the_seed():
    outputs = []
    for seed in (0, 0, 1):
        with trace_function(
            lambda x: compute_attention(x, dropout_p=0.5), sample_input(), seed
        ) as graph:
            outputs += Replay(graph).evaluate(graph.outputs)
    assert [torch.equal(outputs[0], output) for output in outputs[1:]] == [True, False]


def test_model_that_differentiates_attention_has_the_right_jacobian():
    def compute_force(x):
        x = x.requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):
            energy = F.scaled_dot_product_attention(x, x, x.tanh()).square().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    x = sample_input((1, 3, 2))
    hessian = torch.autograd.functional.jacobian(compute_force, x.double()).reshape(6, 6)
    expected = torch.linalg.svdvals(hessian).flip(0).numpy()
    assert isot.measure(compute_force, x).singular_values.values == approx(expected, rel=1e-4)


class AllocationRecorder(TorchDispatchMode):
    """A mode that records the largest storage, in entries, that an operator creates."""

    max_size = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        pointers = {tensor.untyped_storage().data_ptr() for tensor in iterate_tensors(args)}
        for tensor in iterate_tensors(output):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in pointers:
                self.max_size = max(self.max_size, storage.nbytes() // tensor.itemsize)
        return output


LONG_MASK = torch.ones(LONG_TOKEN_COUNT, LONG_TOKEN_COUNT, dtype=torch.bool).tril()
LONG_BIAS = LONG_MASK.float().log()
LONG_ATTENTIONS = {
    "causal": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "boolean mask": lambda x: F.scaled_dot_product_attention(x, x, x, LONG_MASK),
    "additive mask": lambda x: F.scaled_dot_product_attention(x, x, x, LONG_BIAS),
    "dropout": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
    "custom kernel": CustomKernel.apply,
}


@pytest.mark.parametrize("name", LONG_ATTENTIONS)
def test_derivatives_create_no_array_of_tokens_by_tokens(monkeypatch, name):
    use_small_blocks(monkeypatch)
    x = sample_input((1, 1, LONG_TOKEN_COUNT, 64))
    with AllocationRecorder() as recorder, trace_function(LONG_ATTENTIONS[name], x) as graph:
        subgraph = create_model_subgraph(graph)
        replay = Replay(graph, "float64")
        jacobian = JacobianOperator(replay, subgraph, compute_required_values(replay, [subgraph]))
        jacobian.jvp(jacobian.vjp(x.double().reshape(1, -1)))
    assert recorder.max_size < LONG_TOKEN_COUNT**2
