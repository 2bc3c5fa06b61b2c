"""`SyncBatchNorm` on one rank of a process group."""

import copy

import pytest
import torch
from pytest import approx
from torch import nn

import isometry.torch as isot

from support.torch_reference import assert_state_equal


@pytest.fixture
def models(monkeypatch):
    """A model with BatchNorm, and a copy with `SyncBatchNorm` whose synchronization would raise."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    model(3 * torch.randn(16, 8))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda group=None: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group=None: 2)
    return model, nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))


def test_monitor_uses_local_statistics(models):
    local_model, synchronized_model = models
    x = torch.randn(16, 8)
    assert isot.monitor(synchronized_model)(0, x) == approx(isot.monitor(local_model)(0, x))


@pytest.mark.parametrize("is_training", [True, False])
def test_diagnose_uses_local_statistics(models, is_training):
    x = torch.randn(16, 8)
    expected_report, report = (isot.diagnose(model.train(is_training), x) for model in models)
    assert str(report) == str(expected_report)


def test_layer_is_restored(models):
    local_model, synchronized_model = models
    isot.diagnose(synchronized_model, torch.randn(16, 8))
    assert synchronized_model[1].training
    assert_state_equal(synchronized_model, local_model.state_dict())


def test_initialization_matches_local_batch_norm(models):
    x = torch.randn(16, 8)
    for model in models:
        isot.init_(model, x, seed=0, force=True)
    assert_state_equal(models[1], models[0].state_dict())
