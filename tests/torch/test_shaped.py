"""The activation wrappers of `method="shaped"`, and checkpoints that contain them.

Release 0.2.0 wrote the files in fixtures/, from `build_model` and `init_(seed=0, force=True)`.
"""

import copy
import io
from functools import cache
from pathlib import Path

import pytest
import safetensors.torch
import torch
from pytest import approx
from torch import nn

import isometry.torch as isot
from isometry.initialization.shaping import ActivationShape

from support.torch_reference import build_mlp

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
RECORD = torch.load(FIXTURE_DIRECTORY / "shaped_output_0.2.0.pt")


def build_model():
    return nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


@pytest.fixture
def shaped_model():
    isot.init_(model := build_model(), RECORD["x"], seed=1, method="shaped", force=True)
    return model


def test_strict_load_into_unshaped_model_fails(shaped_model):
    with pytest.raises(RuntimeError, match=r"Unexpected key.*1\._extra_state"):
        build_model().load_state_dict(shaped_model.state_dict())


def test_safetensors_file_restores_shapes(shaped_model, tmp_path):
    safetensors.torch.save_file(shaped_model.state_dict(), tmp_path / "model.safetensors")
    other_model = copy.deepcopy(shaped_model)
    other_model[1].shape = ActivationShape(gain=2.0)
    safetensors.torch.load_model(other_model, tmp_path / "model.safetensors")
    assert torch.equal(other_model(RECORD["x"]), shaped_model(RECORD["x"]))


def test_half_precision_state_dict_does_not_round_shapes(shaped_model):
    expected = shaped_model[1].shape
    state = {name: value.half() for name, value in shaped_model.state_dict().items()}
    shaped_model.load_state_dict(state)
    assert shaped_model[1].shape == expected


def test_released_state_dict_loads_strictly(shaped_model):
    shaped_model.load_state_dict(torch.load(FIXTURE_DIRECTORY / "shaped_state_dict_0.2.0.pt"))
    torch.testing.assert_close(shaped_model(RECORD["x"]), RECORD["output"])


def test_released_pickle_computes_recorded_output():
    model = torch.load(FIXTURE_DIRECTORY / "shaped_model_0.2.0.pt", weights_only=False)
    torch.testing.assert_close(model(RECORD["x"]), RECORD["output"])


DEPTH = 20
SMOOTH_ACTIVATIONS = [nn.Tanh, nn.GELU, nn.Softplus]


@cache
def create_deep_shaped_model(activation_class):
    torch.manual_seed(0)
    model = build_mlp(DEPTH, activation_class, 32)
    isot.init_(model, torch.randn(8, 32), seed=0, method="shaped")
    return model


def compute_gaussian_mean(integrand, activation):
    """Return E[`integrand(z, y, dy/dz)`], for a standard normal z and y = `activation(z)`."""
    z = torch.linspace(-9, 9, 200_001, dtype=torch.float64, requires_grad=True)
    y = activation(z)
    derivative = torch.autograd.grad(y.sum(), z)[0]
    with torch.no_grad():
        return float(torch.softmax(-(z**2) / 2, 0) @ integrand(z, y, derivative))


@pytest.mark.parametrize("activation_class", [*SMOOTH_ACTIVATIONS, nn.ReLU])
def test_shaped_activation_has_unit_mean_square(activation_class):
    activation = create_deep_shaped_model(activation_class)[1]
    assert compute_gaussian_mean(lambda z, y, dy: y**2, activation) == approx(1, rel=1e-5)


@pytest.mark.parametrize("activation_class", SMOOTH_ACTIVATIONS)
def test_smooth_activation_meets_kernel_shaping_conditions(activation_class):
    activation = create_deep_shaped_model(activation_class)[1]
    assert compute_gaussian_mean(lambda z, y, dy: y, activation) == approx(0, abs=1e-4)
    assert compute_gaussian_mean(lambda z, y, dy: y * dy * z, activation) == approx(1, abs=1e-4)
    correlation_derivative = compute_gaussian_mean(lambda z, y, dy: dy**2, activation)
    assert correlation_derivative**DEPTH == approx(1.5, abs=1e-4)


@pytest.mark.parametrize("activation_class", [*SMOOTH_ACTIVATIONS, nn.ReLU])
def test_shaped_model_can_be_pickled(activation_class):
    model, x = create_deep_shaped_model(activation_class), torch.randn(8, 32)
    torch.save(model, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), model(x))


def test_state_dict_gains_only_extra_state_keys(shaped_model):
    keys = [key for key in shaped_model.state_dict() if not key.endswith("._extra_state")]
    assert keys == list(build_model().state_dict())
