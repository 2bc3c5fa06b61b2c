import pytest
import torch
from pytest import approx
from torch import nn

import isometry as iso
import isometry.torch as isot

from support.diagnostics import create_healthy_mlp


@pytest.mark.parametrize("memory", [None, 2**20])
def test_report_is_independent_of_the_batch_order(memory):
    model, x = create_healthy_mlp()
    x[:8] = 0
    report = isot.diagnose(model, x.repeat(9, 1), memory=memory)
    flipped_report = isot.diagnose(model, x.flip(0).repeat(9, 1), memory=memory)
    assert report.verdict == flipped_report.verdict == "healthy"
    assert report.log_mean == approx(flipped_report.log_mean, abs=0.05)
    assert ("of the 576 examples" in report.notes[-1]) == (memory is not None)


def test_loss_requires_the_whole_batch_to_fit():
    model, x = create_healthy_mlp()
    with pytest.raises(iso.InvalidInput, match="more than memory"):
        isot.diagnose(model, x.repeat(9, 1), memory=2**20, loss=torch.sum)


def test_trace_leaves_most_of_the_budget_for_temporary_arrays():
    model = nn.Sequential(nn.Linear(4, 4), nn.Upsample(scale_factor=3 * 2**10), nn.Tanh())
    outputs = []
    model[1].register_forward_hook(lambda _, __, output: outputs.append(output.shape))
    with pytest.raises(iso.InvalidInput, match="more than memory"):
        isot.diagnose(model, torch.randn(2, 4, 4), memory=2**20)
    assert not outputs


def test_oversized_layer_is_refused_before_it_runs():
    model = nn.Sequential(nn.Linear(4, 4), nn.Upsample(scale_factor=2**36), nn.Tanh())
    with pytest.raises(iso.InvalidInput, match="more than memory"):
        isot.diagnose(model, torch.randn(2, 4, 4), memory=2**20)
