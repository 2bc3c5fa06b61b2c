import pytest
import torch
from torch import nn

import isometry.torch as isot

from support.diagnostics import apply_first_action


@pytest.fixture
def large_activation_model():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.LayerNorm(32))
    model[2].weight.data *= 3e5
    return model, torch.randn(8, 32)


def test_large_activations_are_healthy_in_float32(large_activation_model):
    assert isot.diagnose(*large_activation_model).verdict == "healthy"


def test_action_removes_a_float16_overflow(large_activation_model):
    model, x = (value.half() for value in large_activation_model)
    report = isot.diagnose(model, x)
    assert report.verdict == "overflow"
    assert report.layer == "2"
    assert not model(x).isfinite().all()
    apply_first_action(model, report)
    assert model(x).isfinite().all()
