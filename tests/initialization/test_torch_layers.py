"""`init_` on less common PyTorch layers and arrangements of layers."""

import copy

import pytest
import torch
from pytest import approx
from torch import nn

import isometry as iso
import isometry.torch as isot

from support.gradients import assert_gradients_flow
from support.torch_reference import (
    FunctionalModel,
    TwoLayerModel,
    build_mlp,
    compute_float64_singular_values,
)


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


def test_unrolled_rnn_cell_gets_critical_state_weight():
    def unroll_cell(layers, x):
        state = None
        for step_input in x.unbind(1):
            state = layers[0](step_input, state)
        return state

    cell = nn.RNNCell(4, 24)
    report = isot.init_(FunctionalModel(unroll_cell, cell), torch.randn(8, 40, 4), seed=0)
    assert report.verdict == "healthy"
    expected = iso.critical("tanh", 40, spread=3).sigma_w
    assert torch.linalg.svdvals(cell.weight_hh.detach()).numpy() == approx(expected, rel=1e-5)


def test_vanishing_gradients_through_time_are_fixed():
    def run_recurrence(layers, x):
        state = x.new_zeros(len(x), 32)
        for step_input in x.unbind(1):
            state = torch.tanh(layers[0](torch.cat([step_input, state], 1)))
        return state

    model, x = FunctionalModel(run_recurrence, nn.Linear(40, 32)), torch.randn(8, 30, 8)
    assert "first step" in isot.diagnose(model, x).fix
    assert isot.init_(model, x, seed=0).verdict == "healthy"
    assert_gradients_flow(model, x)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 4, 5, padding=2), (4, 9)),
        (nn.Conv3d(2, 2, 3, padding=1), (2, 3, 3, 3)),
        (nn.Conv2d(2, 8, 3, stride=2, padding=1), (2, 6, 6)),
        (nn.Conv2d(3, 48, 4, stride=4), (3, 8, 8)),
        (nn.ConvTranspose2d(8, 2, 4, stride=2, padding=1, groups=2), (8, 3, 3)),
        (nn.ConvTranspose1d(3, 5, 3, padding=1), (3, 6)),
    ],
)
def test_convolution_becomes_isometry_with_unit_output(layer, shape):
    x = torch.randn(1, *shape)
    isot.init_(layer, x, seed=0)
    singular_values = compute_float64_singular_values(layer, x)
    assert singular_values == approx(singular_values[0], rel=1e-5)
    assert float(layer(x).detach().square().mean()) == approx(1, rel=1e-4)


def build_rezero_block():
    def add_branch(layers, x):
        return x + layers[1].weight * layers[0](x).relu()

    return FunctionalModel(add_branch, nn.Linear(8, 8), nn.PReLU(init=0.0))


# For each case, a function from a block's index to its layers, and the shape of the input.
STACKS = {
    "even_kernel": (lambda _: [nn.Conv1d(8, 8, 4, padding="same"), nn.Tanh()], (8, 8, 16)),
    "causal_padding": (
        lambda _: [nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(8, 8, 3), nn.Tanh()],
        (8, 8, 16),
    ),
    "norm_after_relu": (lambda _: [nn.Linear(64, 64), nn.ReLU(), nn.LayerNorm(64)], (64, 64)),
    "prelu": (lambda _: [nn.Linear(64, 64), nn.PReLU(64)], (16, 64)),
    "mixed_activations": (
        lambda index: [nn.Linear(64, 64), (nn.ReLU, nn.Tanh, nn.GELU)[index % 3]()],
        (16, 64),
    ),
    "depthwise_separable": (
        lambda _: [
            nn.Conv1d(16, 16, 1),
            nn.ReLU(),
            nn.Conv1d(16, 16, 3, 1, 1, groups=16),
            nn.ReLU(),
        ],
        (8, 16, 9),
    ),
    "rezero": (lambda _: [build_rezero_block()], (8, 8)),
}


@pytest.mark.parametrize(("build_layers", "shape"), STACKS.values(), ids=STACKS)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_deep_stack_becomes_healthy(build_layers, shape):
    model = nn.Sequential(*(layer for index in range(20) for layer in build_layers(index)))
    x = torch.randn(shape)
    report = isot.init_(model, x, seed=0)
    assert_gradients_flow(model, x)
    assert report.verdict == "healthy"
    assert report.spread < 8


def create_sparse_embedding_case():
    model = nn.Sequential(nn.Embedding(50, 8, sparse=True), TwoLayerModel(torch.relu))
    return model, torch.randint(50, (16,))


def create_embedding_bag_case():
    model = nn.Sequential(nn.EmbeddingBag(50, 8), TwoLayerModel(torch.relu))
    return model, torch.randint(50, (16, 3))


def create_sparse_adjacency_case():
    adjacency = torch.eye(16).roll(1, 0).to_sparse()
    return TwoLayerModel(lambda x: torch.sparse.mm(adjacency, x)), torch.randn(16, 8)


@pytest.mark.parametrize(
    "create_case",
    [create_sparse_embedding_case, create_embedding_bag_case, create_sparse_adjacency_case],
)
def test_sparse_model_stays_healthy(create_case):
    model, x = create_case()
    assert isot.diagnose(model, x).verdict == "healthy"
    assert isot.init_(model, x, seed=0).verdict == "healthy"
    assert_gradients_flow(model, x)


def test_unreachable_spread_raises():
    with pytest.raises(iso.NoCriticalPoint, match="always 3"):
        isot.init_(build_mlp(3, nn.ReLU, 64), torch.randn(4, 64), spread=1.0)


def test_head_on_frozen_backbone_sets_only_trainable_parameters():
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
    model.requires_grad_(False).append(nn.Linear(32, 3))[4].bias.requires_grad_(False)
    old_state, x = copy.deepcopy(model.state_dict()), torch.randn(64, 8)
    report = isot.init_(model, x, seed=0)
    new_state = model.state_dict()
    changed_names = [name for name in old_state if not new_state[name].equal(old_state[name])]
    assert changed_names == ["4.weight"]
    assert report.plan.skipped == dict.fromkeys(old_state.keys() - changed_names, "it is frozen")
    assert float(model(x).detach().square().mean()) == approx(1, rel=0.1)
    assert not model[4].weight[:, :16].allclose(-model[4].weight[:, 16:])  # it is not mirrored


def test_lora_adapter_keeps_its_output():
    class LoRA(nn.ModuleList):
        def forward(self, x):
            return self[0](x) + 2 * self[2](self[1](x))

    layers = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2), nn.Linear(2, 8, bias=False)
    nn.init.zeros_(layers[2].weight)
    model, x = nn.Sequential(LoRA(layers), nn.Tanh(), nn.Linear(8, 3)), torch.randn(16, 8)
    expected = model[0](x)
    assert isot.init_(model, x, seed=0).verdict == "healthy"
    assert torch.equal(model[0](x), expected)
