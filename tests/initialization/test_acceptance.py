"""`init_` commits its result only if the diagnosis accepts it, or if `force=True`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import isometry as iso
import isometry.torch as isot

from support.initialization import build_mlp, has_state


def test_linear_network_is_accepted_despite_verdict(framework):
    model = framework.create_mlp([16] * 6, lambda x: x)
    x = framework.sample_normal(8, 16)
    assert framework.api.init_(model, x, seed=0).verdict == "nearly linear"
    assert np.ptp(np.linalg.svdvals(framework.compute_jacobian(model, x[:1]))) < 1e-5


def test_result_worse_than_original_is_rejected():
    model = build_mlp(4, nn.ReLU)
    isot.init_(model, x := torch.randn(8, 32), seed=0)
    # The original weights compensate for a frozen layer that attenuates the signal.
    model[4].weight.data *= 100
    model[6].weight.data *= 0.01
    model[6].requires_grad_(False)
    original_state = copy.deepcopy(model.state_dict())
    with pytest.raises(iso.NotInitialised, match="would make the model worse"):
        isot.init_(model, x, seed=0)
    assert has_state(model, original_state)


@pytest.fixture
def saturated_model():
    """A model whose layer "2" has a bias that saturates its activation."""
    model = build_mlp(4, nn.Tanh)
    nn.init.constant_(model[2].bias, 1e3)
    return model


def test_faulty_result_is_rejected_with_findings(saturated_model):
    original_state = copy.deepcopy(saturated_model.state_dict())
    with pytest.raises(iso.NotInitialised, match="the model is unchanged") as error_info:
        isot.init_(saturated_model, torch.randn(8, 32), seed=0, exclude="2")
    assert error_info.value.findings[0].layer == "2"
    assert has_state(saturated_model, original_state)


@pytest.mark.parametrize(("option", "is_written"), [("dry_run", False), ("force", True)])
def test_option_returns_report_of_faulty_result(saturated_model, option, is_written):
    original_state = copy.deepcopy(saturated_model.state_dict())
    report = isot.init_(saturated_model, torch.randn(8, 32), seed=0, exclude="2", **{option: True})
    assert report.layer == "2"
    assert has_state(saturated_model, original_state) != is_written
