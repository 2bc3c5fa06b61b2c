"""Attention in each form that is traced as one node, with an explicit formula as its reference."""

import math
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.nn import functional as F

from isometry.graph.adapter import ExecutionMode
from isometry.graph.replay import Replay
from isometry.torch.adapter import TorchAdapter
from isometry.torch.attention import kernel

TOKEN_COUNT = 7
# The queries, the keys and the values of 2 examples, with 4 heads of size 3.
INPUT_SHAPE = (2, 3, 4, TOKEN_COUNT, 3)
CAUSAL_MASK = torch.ones(TOKEN_COUNT, TOKEN_COUNT, dtype=torch.bool).tril()
# The first query has no key to attend to.
STRICT_MASK = CAUSAL_MASK.tril(-1)
PADDING_MASK = (torch.arange(TOKEN_COUNT) < torch.tensor([[4], [6]]))[:, None, None]
BIAS = torch.randn(2, 4, TOKEN_COUNT, TOKEN_COUNT, generator=torch.Generator().manual_seed(0))


class AttentionCase(NamedTuple):
    """A function from the queries, keys and values to the arguments of attention."""

    create_arguments: Callable

    def compute_fused(self, x):
        *operands, options = self.create_arguments(*x.unbind(1))
        return F.scaled_dot_product_attention(*operands, **options)

    def compute_logits(self, x):
        query, key, _, options = self.create_arguments(*x.unbind(1))
        if options.get("enable_gqa"):
            key = key.repeat_interleave(2, -3)
        logits = query @ key.mT * options.get("scale", query.shape[-1] ** -0.5)
        mask = options.get("attn_mask", 0.0)
        if options.get("is_causal"):
            mask = torch.ones(logits.shape[-2:], dtype=torch.bool).tril()
        if torch.is_tensor(mask) and mask.dtype == torch.bool:
            return logits.masked_fill(~mask, -math.inf)
        return logits + mask

    def compute_weights(self, x):
        exponentials = self.compute_logits(x).exp()
        return exponentials / exponentials.sum(-1, keepdim=True).clamp(min=1e-30)

    def compute_explicit(self, x):
        _, _, value, options = self.create_arguments(*x.unbind(1))
        if options.get("enable_gqa"):
            value = value.repeat_interleave(2, -3)
        return self.compute_weights(x) @ value


ATTENTION_CASES = {
    name: AttentionCase(create_arguments)
    for name, create_arguments in {
        "scaled": lambda q, k, v: (q, k, v, {"scale": 0.9}),
        "causal": lambda q, k, v: (q, k, v, {"is_causal": True}),
        "causal with extra keys": lambda q, k, v: (q[..., :4, :], k, v, {"is_causal": True}),
        "boolean mask": lambda q, k, v: (q, k, v, {"attn_mask": STRICT_MASK}),
        "padding mask": lambda q, k, v: (q, k, v, {"attn_mask": PADDING_MASK}),
        "constant bias": lambda q, k, v: (q, k, v, {"attn_mask": BIAS}),
        "input-dependent bias": lambda q, k, v: (q, k, v, {"attn_mask": (v @ q.mT).sin()}),
        "grouped": lambda q, k, v: (q, k[:, :2], v[:, :2], {"enable_gqa": True}),
        "broadcast keys": lambda q, k, v: (q, k[:1, :1], v[:, :1], {}),
        "no head axis": lambda q, k, v: (q[:, 0], k[:, 0], v[:, 0], {"attn_mask": CAUSAL_MASK}),
        "narrow causal values": lambda q, k, v: (q, k, v[..., :2], {"is_causal": True}),
        "one tensor": lambda q, k, v: (q, q, q, {}),
    }.items()
}


class CustomKernel(torch.autograd.Function):
    """A stand-in for flash-attn: it rejects float64, and has no second derivative."""

    @staticmethod
    def forward(ctx, x):
        if x.dtype == torch.float64:
            raise TypeError("x must not be float64")
        ctx.save_for_backward(x)
        return F.scaled_dot_product_attention(x, x, x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, cotangent):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(F.scaled_dot_product_attention(x, x, x), x, cotangent)


def use_small_blocks(monkeypatch):
    """Make attention on a few tokens run as it does on thousands: fused, or by several blocks."""
    monkeypatch.setattr(kernel, "_MAX_STORED_LOGIT_COUNT", 0)
    monkeypatch.setattr(kernel, "_CPU_BLOCK_ENTRY_COUNT", 0)


def sample_input(shape=INPUT_SHAPE, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@contextmanager
def trace_function(function, x, seed=0):
    """Yield the graph of `function` on `x`, in training mode."""
    with TorchAdapter(function, x, ExecutionMode.TRAINING, seed) as adapter:
        yield adapter.trace()


def linearize_graph(graph, precision):
    replay = Replay(graph, precision)
    [point] = replay.evaluate([graph.start])
    return graph.backend.linearize(
        lambda x: replay.evaluate(graph.outputs[:1], {graph.start: x})[0], point
    )


def compute_relative_error(actual, expected):
    return float((actual.reshape(expected.shape) - expected).norm() / expected.norm())


def compute_product_errors(linearization, function, x, row_count):
    """Return the errors of the output, J^T u and J v, against autograd on `function` in float64."""
    output = function(x.double())
    cotangents = sample_input((row_count, *output.shape), seed=1).to(output)
    tangents = sample_input((row_count, *x.shape), seed=2).to(output)
    functional = torch.autograd.functional
    vjps = torch.stack([functional.vjp(function, x.double(), row)[1] for row in cotangents])
    jvps = torch.stack([functional.jvp(function, x.double(), row)[1] for row in tangents])
    return [
        compute_relative_error(linearization.output.detach(), output),
        compute_relative_error(linearization.vjp(cotangents.flatten(1)), vjps),
        compute_relative_error(linearization.jvp(tangents.flatten(1)), jvps),
    ]
