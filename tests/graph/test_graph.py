import pytest
import torch
from torch import nn

from isometry.errors import UnsupportedModel
from isometry.graph.primitives import Input

from support.tracing import FunctionModule, sample_input, trace_model

INPUT = sample_input(2, 8)


def test_a_mask_input_does_not_carry_the_signal():
    graph = trace_model(lambda mask, x: x.tanh() * mask, (torch.ones(2, 8), INPUT))
    signal_inputs = [node for node in graph.signal_nodes if isinstance(node.primitive, Input)]
    assert signal_inputs == [graph.start]


def test_a_returned_hidden_state_is_not_an_output():
    def forward(module, x):
        hidden = module.encoder(x)
        return module.head(hidden), hidden

    model = FunctionModule(forward, encoder=nn.Linear(8, 8), head=nn.Linear(8, 3))
    assert [node.shape for node in trace_model(model, INPUT).outputs] == [(2, 3)]


def test_the_channel_axis_follows_a_permutation():
    model = FunctionModule(lambda module, x: module.conv(x).mT, conv=nn.Conv1d(3, 5, 1))
    graph = trace_model(model, sample_input(2, 3, 7))
    assert graph.channel_axes[graph.outputs[0]] == -1


def test_an_output_that_ignores_the_input_is_rejected():
    with pytest.raises(UnsupportedModel, match="does not depend differentiably"):
        trace_model(lambda x: torch.ones(2, 8), INPUT)


@pytest.mark.parametrize(("last_entry", "expected_shape"), [(1.0, (2, 8)), (0.5, (5, 2, 8))])
def test_every_chunk_of_a_large_input_is_tested_for_mask_values(
    monkeypatch, last_entry, expected_shape
):
    monkeypatch.setattr("isometry.graph.graph._MAX_CHUNK_SIZE", 16)
    mask = torch.ones(5, 2, 8)
    mask[-1, -1, -1] = last_entry
    assert trace_model(lambda mask, x: x * mask, (mask, INPUT)).start.shape == expected_shape
