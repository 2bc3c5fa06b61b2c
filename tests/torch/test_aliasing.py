"""Parameters are identified by their memory."""

import copy

import pytest
import torch
from torch import nn

import isometry.torch as isot

from support.torch_reference import assert_state_equal

X = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
TOKEN_IDS = torch.randint(12, (4, 6), generator=torch.Generator().manual_seed(0))


def build_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def build_language_model(assign):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 12))
    model[3].weight = model[0].weight
    model.load_state_dict(model.state_dict(), assign=assign)
    assert (model[3].weight is model[0].weight) != assign
    return model


def test_assigned_state_dict_gives_result_of_ordinary_tie():
    model, expected_model = build_language_model(assign=True), build_language_model(assign=False)
    report = isot.init_(model, TOKEN_IDS, seed=0)
    assert report.to_json() == isot.init_(expected_model, TOKEN_IDS, seed=0).to_json()
    assert_state_equal(model, expected_model.state_dict())


@pytest.mark.parametrize(
    "options", [{"only": "3"}, {"only": "0"}, {"exclude": "0"}, {"exclude": "3.weight"}]
)
def test_partly_selected_tie_is_kept(options):
    model = build_language_model(assign=True)
    expected = model[0].weight.detach().clone()
    report = isot.init_(model, TOKEN_IDS, seed=0, force=True, **options)
    assert torch.equal(model[0].weight, expected)
    assert {"0.weight", "3.weight"} <= report.plan.skipped.keys()


@pytest.mark.parametrize(
    "create_view",
    [torch.t, lambda weight: weight[2:6], lambda weight: weight.view(16, 4).t()[:, :8]],
)
def test_view_gives_result_of_view_taken_in_forward(create_view):
    model, expected_model = build_mlp(), build_mlp()
    model[4].weight = nn.Parameter(create_view(model[0].weight.detach()))
    model[4].bias = None
    expected_model[4] = nn.Identity()
    expected_model[4].forward = lambda x: nn.functional.linear(
        x, create_view(expected_model[0].weight)
    )
    for candidate in (model, expected_model):
        isot.init_(candidate, X, seed=0, force=True)
    torch.testing.assert_close(model(X), expected_model(X))


@pytest.mark.parametrize("layout", ["rows", "columns", "registered"])
def test_disjoint_slices_are_independent(layout):
    model, expected_model = build_mlp(), build_mlp()
    storage = torch.zeros(3 * 64)
    if layout == "registered":
        model.register_buffer("storage", storage, persistent=False)
    slices = storage.view(8, 24).split(8, dim=1) if layout == "columns" else storage.view(3, 8, 8)
    for layer, weight in zip(model[::2], slices, strict=True):
        layer.weight = nn.Parameter(weight.copy_(layer.weight.detach()))
    for candidate in (model, expected_model):
        isot.init_(candidate, X, seed=0, exclude="2", force=True)
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict())


def add_frozen_alias(model):
    model[2].weight = nn.Parameter(model[0].weight.detach(), requires_grad=False)


def add_buffer_alias(model):
    model.register_buffer("first_row", model[0].weight.detach()[0])


def add_partial_overlap(model):
    storage = torch.randn(12, 8) / 3
    model[0].weight, model[2].weight = nn.Parameter(storage[:8]), nn.Parameter(storage[4:])


def add_alias_through_numpy(model):
    model.register_buffer("last_row", torch.from_numpy(model[0].weight.detach().numpy()[-1]))


def expand_weight(model):
    model[0].weight = nn.Parameter(torch.randn(8).expand(8, 8))


@pytest.mark.parametrize(
    "add_overlap",
    [
        add_frozen_alias,
        add_buffer_alias,
        add_partial_overlap,
        add_alias_through_numpy,
        expand_weight,
    ],
)
def test_overlapping_parameter_that_is_not_tied_is_kept(add_overlap):
    add_overlap(model := build_mlp())
    old_state = copy.deepcopy(model.state_dict())
    skipped = isot.init_(model, X, seed=0, force=True).plan.skipped
    assert "memory" in skipped["0.weight"]
    for name in [*skipped, *dict(model.named_buffers())]:
        assert torch.equal(model.state_dict()[name], old_state[name]), name


@pytest.mark.parametrize("options", [{"exclude": ["2"]}, {"only": ["0", "4"]}])
def test_module_shared_with_unselected_path_is_kept(options):
    torch.manual_seed(0)
    shared = nn.Linear(8, 8)
    model = nn.Sequential(shared, nn.Tanh(), shared, nn.Tanh(), nn.Linear(8, 3))
    expected = shared.weight.clone()
    isot.init_(model, torch.randn(16, 8), seed=0, force=True, **options)
    assert torch.equal(shared.weight, expected)
