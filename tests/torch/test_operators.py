"""PyTorch's fused transformer and recurrent layers are recognized."""

import copy

import pytest
import torch
from pytest import approx
from torch import nn

import isometry.torch as isot

from support.torch_reference import (
    compute_autograd_singular_values,
    measure_singular_values,
)

MODEL_BUILDERS = {
    "transformer": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 3
    ),
    "rnn": lambda: nn.RNN(8, 8, 2, batch_first=True),
    "gru": lambda: nn.GRU(8, 8, batch_first=True),
    "bidirectional_lstm": lambda: nn.LSTM(8, 8, batch_first=True, bidirectional=True),
}


@pytest.fixture(scope="module", params=MODEL_BUILDERS)
def initialized_case(request):
    """The model after `init_`, the report of that call, and one example."""
    torch.manual_seed(0)
    model, x = MODEL_BUILDERS[request.param](), torch.randn(1, 4, 8)
    return model, isot.init_(model, torch.randn(8, 4, 8), seed=0), x


def test_every_parameter_is_initialized(initialized_case):
    _, report, _ = initialized_case
    assert report.verdict == "healthy"
    assert report.plan.skipped == {}


def test_singular_values_match_autograd(initialized_case):
    model, _, x = initialized_case
    float64_model = copy.deepcopy(model).double().eval()
    expected = compute_autograd_singular_values(lambda x: float64_model(x)[0], x.double())
    assert measure_singular_values(model, x) == approx(expected, abs=1e-5)
