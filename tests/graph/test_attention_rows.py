"""The rows and statistics of an attention block equal those of the explicit formula."""

import numpy as np
import pytest
import torch
from pytest import approx
from torch.nn import functional as F

from isometry.graph import attention_rows
from isometry.graph.attention_rows import (
    compute_attention_rows,
    compute_attention_statistics,
    create_calls_without_dropout,
    select_queries,
)
from isometry.graph.blocks import AttentionBlock
from isometry.graph.parser import parse_graph
from isometry.graph.replay import Replay

from support.attention import ATTENTION_CASES, sample_input, trace_function


def get_attention_block(graph):
    [block] = parse_graph(graph).get_blocks(AttentionBlock)
    return block


@pytest.mark.parametrize("name", ATTENTION_CASES)
def test_fused_block_matches_the_formula(monkeypatch, name):
    monkeypatch.setattr(attention_rows, "_MAX_SAMPLED_ROW_COUNT", 4)
    monkeypatch.setattr(attention_rows, "_MIN_SAMPLED_ROW_COUNT", 4)
    case, x = ATTENTION_CASES[name], sample_input()
    indices = np.array([0, 3])
    with trace_function(case.compute_fused, x) as graph:
        block = get_attention_block(graph)
        rows = compute_attention_rows(block, Replay(graph), {}, indices)
        statistics = compute_attention_statistics(block, Replay(graph), {})
    logits, weights = case.compute_logits(x), case.compute_weights(x)
    torch.testing.assert_close(rows.logits, logits[..., indices, :])
    torch.testing.assert_close(rows.weights, weights[..., indices, :])
    all_rows = weights.flatten(0, -2)
    sample = all_rows[:: len(all_rows) // 4 | 1]
    second_weight, largest_weight = sample.sort().values.quantile(0.5, dim=0)[-2:]
    entropy = torch.special.entr(sample).sum(1).mean()
    expected = torch.stack([entropy, logits.max(), largest_weight, second_weight])
    torch.testing.assert_close(torch.stack(statistics), expected)


def test_explicit_block_with_keys_first_gives_rows_of_queries():
    def compute_attention(x):
        query, key, value = x.unbind(1)
        return (key @ query.mT).softmax(-2).mT @ value

    x = sample_input()
    with trace_function(compute_attention, x) as graph:
        rows = compute_attention_rows(get_attention_block(graph), Replay(graph), {}, np.array([2]))
    torch.testing.assert_close(rows.logits, x[:, 0, :, 2:3] @ x[:, 1].mT)


def test_fused_block_includes_constant_factors_in_its_scale():
    def compute_attention(x):
        return F.scaled_dot_product_attention(3 * x[:, 0], x[:, 1] / 2, x[:, 2], scale=0.5)

    with trace_function(compute_attention, sample_input()) as graph:
        assert get_attention_block(graph).scale == approx(0.75)


def test_selected_queries_span_the_sequence():
    with trace_function(ATTENTION_CASES["causal"].compute_fused, sample_input()) as graph:
        first, second, third, last = select_queries(get_attention_block(graph), 4)
    assert 0 == first < second < third < last == 6


def test_dropout_can_be_removed_from_a_replay():
    x = sample_input()
    with trace_function(
        lambda x: F.scaled_dot_product_attention(*x.unbind(1), dropout_p=0.5), x
    ) as graph:
        [output] = Replay(graph, calls=create_calls_without_dropout(graph)).evaluate(graph.outputs)
    torch.testing.assert_close(output, F.scaled_dot_product_attention(*x.unbind(1)))
