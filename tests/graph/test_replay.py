import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn

from isometry.graph.replay import NonFiniteError, Replay

from support.tracing import sample_input, trace_model

INPUT = sample_input(2, 8)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def test_a_float64_replay_equals_the_float64_model(model):
    graph = trace_model(model, INPUT)
    actual = Replay(graph, "float64").evaluate_to_numpy(graph.outputs[0])
    assert actual == approx(model.double()(INPUT.double()).detach().numpy(), abs=1e-12)


def test_an_override_replaces_a_parameter(model):
    graph = trace_model(model, INPUT)
    replay = Replay(graph, overrides={graph.parameters["2.weight"]: np.zeros((3, 8))})
    assert replay.evaluate_to_numpy(graph.outputs[0])[0] == approx(model[2].bias.tolist())


def test_a_nan_is_reported_at_the_layer_that_produces_it(model):
    nn.init.constant_(model[0].weight, torch.nan)
    graph = trace_model(model, INPUT)
    with pytest.raises(NonFiniteError, match="NaN first appears in layer '0'"):
        Replay(graph).validate_finite(graph.outputs)
