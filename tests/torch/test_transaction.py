"""`init_` changes the values of parameters, and no other property of the model."""

import pickle

import pytest
import torch
from torch import nn

import isometry.torch as isot

from support.torch_reference import build_mlp

X = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.LazyLinear(2)
    )
    model[0].to(memory_format=torch.channels_last)
    return model


def test_explicit_seed_does_not_advance_global_generator(model):
    expected = torch.get_rng_state()
    isot.init_(model, X, seed=0)
    assert torch.equal(torch.get_rng_state(), expected)


def test_memory_format_is_preserved(model):
    isot.init_(model, X, seed=0)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_existing_optimizer_still_updates_model(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    isot.init_(model, X, seed=0)
    loss = model(X).square().mean()
    loss.backward()
    optimizer.step()
    assert model(X).square().mean() != loss


def test_initialized_model_can_be_pickled(model):
    isot.init_(model, X, seed=0)
    assert torch.equal(pickle.loads(pickle.dumps(model))(X), model(X))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_dtype_is_preserved(dtype):
    model = build_mlp(4).to(dtype)
    assert isot.init_(model, torch.randn(8, 16).to(dtype), seed=0).verdict == "healthy"
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
