"""The products with the Jacobian of fused attention equal those of the explicit formula."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex_module

from isometry.graph.replay import Replay

from support.attention import (
    ATTENTION_CASES,
    BIAS,
    CAUSAL_MASK,
    TOKEN_COUNT,
    compute_product_errors,
    linearize_graph,
    sample_input,
    trace_function,
    use_small_blocks,
)

TOLERANCES = {"float32": 1e-5, "float64": 1e-12}


@pytest.mark.parametrize(
    ("has_blocks", "precision", "row_count"),
    [(False, "float64", 2), (True, "float64", 2), (True, "float32", 1)],
)
@pytest.mark.parametrize("name", ATTENTION_CASES)
def test_products_match_explicit_attention(monkeypatch, name, has_blocks, precision, row_count):
    if has_blocks:
        use_small_blocks(monkeypatch)
    case, x = ATTENTION_CASES[name], sample_input()
    with trace_function(case.compute_fused, x) as graph:
        linearization = linearize_graph(graph, precision)
        errors = compute_product_errors(linearization, case.compute_explicit, x, row_count)
    assert max(errors) < TOLERANCES[precision]


def test_products_of_several_rows_need_no_loop_over_the_graph(monkeypatch):
    use_small_blocks(monkeypatch)
    case, x = ATTENTION_CASES["causal"], sample_input()
    with trace_function(case.compute_fused, x) as graph:
        linearization = linearize_graph(graph, None)
        compute_product_errors(linearization, case.compute_explicit, x, row_count=2)
    assert linearization._supports_vmap


@pytest.mark.parametrize(
    ("query_factor", "key_factor", "value_factor"),
    [(1, 1, 1), (0, 0, 1), (1, 1, 0), (1e-3, 1e3, 1e4), (3, 3, 1e-4)],
)
def test_approximate_jvp_is_accurate_at_any_scale(
    monkeypatch, query_factor, key_factor, value_factor
):
    use_small_blocks(monkeypatch)
    case = ATTENTION_CASES["causal"]
    factors = torch.tensor([query_factor, key_factor, value_factor])
    x = sample_input() * factors[:, None, None, None]
    with trace_function(case.compute_fused, x) as graph:
        graph.backend.allows_approximate_jvp = True
        errors = compute_product_errors(linearize_graph(graph, None), case.compute_explicit, x, 1)
    assert errors[-1] < 5e-3


def test_approximate_jvp_in_bfloat16_has_only_its_rounding_error(monkeypatch):
    use_small_blocks(monkeypatch)
    case, x = ATTENTION_CASES["boolean mask"], sample_input().bfloat16()
    with trace_function(case.compute_fused, x) as graph:
        graph.backend.allows_approximate_jvp = True
        errors = compute_product_errors(linearize_graph(graph, None), case.compute_explicit, x, 1)
    assert errors[-1] < torch.finfo(torch.bfloat16).eps


def compute_dropout_attention(x):
    return F.scaled_dot_product_attention(*x.unbind(1), dropout_p=0.5, is_causal=True)


@pytest.mark.parametrize("has_blocks", [False, True])
def test_dropout_uses_one_mask_in_every_pass(monkeypatch, has_blocks):
    if has_blocks:
        use_small_blocks(monkeypatch)
    case, x = ATTENTION_CASES["causal"], sample_input()
    with trace_function(compute_dropout_attention, x) as graph:
        [node] = graph.outputs
        identity = torch.eye(TOKEN_COUNT).expand(2, 4, -1, -1)
        kept_weights = node.call([x[:, 0], x[:, 1], identity], None)

        def compute_expected(x):
            return (2 * (kept_weights > 0) * case.compute_weights(x)) @ x[:, 2]

        errors = compute_product_errors(linearize_graph(graph, "float64"), compute_expected, x, 2)
    assert max(errors) < TOLERANCES["float64"]


def test_dropout_keeps_the_expected_fraction_of_weights(monkeypatch):
    use_small_blocks(monkeypatch)

    def compute_attention(x):
        return F.scaled_dot_product_attention(0 * x, x, 0 * x + torch.eye(32), dropout_p=0.25)

    with trace_function(compute_attention, sample_input((4, 32, 32))) as graph:
        [weights] = Replay(graph).evaluate(graph.outputs)
    assert float((weights > 0).float().mean()) == pytest.approx(0.75, abs=0.03)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_products_match_explicit_attention(monkeypatch):
    use_small_blocks(monkeypatch)
    block_mask = flex_module.create_block_mask(
        lambda example, head, row, column: row >= column, 1, 1, TOKEN_COUNT, TOKEN_COUNT, "cpu"
    )

    def compute_flex_attention(x):
        query, key, value = x.unbind(1)
        gates = value[..., 0]

        def modify_score(score, example, head, row, column):
            return score.tanh() * gates[example, head, row] + BIAS[example][head][row, column]

        return flex_module.flex_attention(
            query, key[:, :2], value[:, :2], modify_score, block_mask, enable_gqa=True
        )

    def compute_explicit_attention(x):
        query, key, value = x.unbind(1)
        logits = (query @ key[:, [0, 0, 1, 1]].mT / math.sqrt(3)).tanh() * value[..., :1] + BIAS
        return logits.masked_fill(~CAUSAL_MASK, -math.inf).softmax(-1) @ value[:, [0, 0, 1, 1]]

    x = sample_input()
    with trace_function(compute_flex_attention, x) as graph:
        linearization = linearize_graph(graph, "float64")
        errors = compute_product_errors(linearization, compute_explicit_attention, x, 2)
    assert max(errors) < TOLERANCES["float64"]
