"""Rank collapse and entropy collapse over the logit scale and the branch scale."""

import pytest

import isometry as iso


@pytest.fixture(scope="module")
def phases():
    network = iso.transformer(16, post_norm=True)
    return iso.attention_phases(network, logit_scale=[0.3, 30], branch_scale=[0.05, 1])


def test_tokens_collapse_under_strong_branches(phases):
    assert phases.collapsed[:, 0].tolist() == [False, True]


def test_attention_freezes_under_large_logits(phases):
    assert phases.frozen.tolist() == [[False, True], [False, True]]


def test_network_without_attention_is_rejected():
    with pytest.raises(iso.InvalidInput, match="with attention"):
        iso.attention_phases(iso.cnn(2))
