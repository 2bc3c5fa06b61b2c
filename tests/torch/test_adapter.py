"""The adapter accepts models in any dtype or autograd mode, and leaves them unchanged."""

import copy
from concurrent.futures import ThreadPoolExecutor

import accelerate
import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn.utils import parametrizations

import isometry as iso
import isometry.torch as isot
from isometry.graph.adapter import ExecutionMode
from isometry.torch.adapter import TorchAdapter
from isometry.torch.backend import TorchBackend

from support.torch_reference import (
    FunctionalModel,
    assert_state_equal,
    build_mlp,
    compute_autograd_singular_values,
    compute_float64_singular_values,
    measure_singular_values,
)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_model_matches_autograd(dtype):
    model, x = build_mlp(4).to(dtype), torch.randn(1, 16).to(dtype)
    expected = compute_float64_singular_values(model, x)
    assert measure_singular_values(model, x) == approx(expected, rel=1e-3)


@pytest.mark.parametrize("disable_grad", [torch.no_grad, torch.inference_mode])
def test_partly_frozen_model_is_traced_with_grad_disabled(disable_grad):
    with disable_grad():
        model, x = build_mlp(3), torch.randn(1, 16)
        model[0].requires_grad_(False)
        actual = measure_singular_values(model, x)
        assert isot.diagnose(model, x).verdict == "healthy"
    reference_model = build_mlp(3)
    reference_model.load_state_dict(model.state_dict())
    assert actual == approx(compute_float64_singular_values(reference_model, x), rel=1e-3)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_modules_called_by_function_are_traced_in_evaluation_mode():
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.5))
    x = torch.randn(8, 6)
    actual = measure_singular_values(lambda x: model(x), x)
    assert actual == approx(measure_singular_values(model, x))
    assert model[1].num_batches_tracked == 0
    assert model[2].training


@pytest.mark.parametrize(
    "parametrize_module",
    [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm],
)
def test_parametrized_model_is_measured_without_side_effects(parametrize_module):
    model, x = build_mlp(2), torch.randn(1, 16)
    parametrize_module(model[2])
    expected_state = copy.deepcopy(model.state_dict())
    expected = compute_autograd_singular_values(model.eval(), x)[-1]
    assert isot.measure(model.train(), x).largest == approx(expected, rel=1e-4)
    assert_state_equal(model, expected_state)


def test_offloaded_model_raises_without_advising_to_empty():
    model = accelerate.cpu_offload(build_mlp(2), execution_device="cpu")
    with pytest.raises(iso.UnsupportedModel, match=r"0\.weight is offloaded") as raised:
        isot.measure(model, torch.randn(2, 16))
    assert "to_empty" not in str(raised.value)


@pytest.mark.parametrize("failing_stage", ["trace", "replay", "backward"])
def test_allocation_failure_raises_memory_error(failing_stage):
    def allocate_in_stage(stage):
        if stage == failing_stage:
            torch.empty(2**60, dtype=torch.uint8)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):  # the replay is in float32, so a fallback to bfloat16 would succeed
            allocate_in_stage("replay" if x.dtype == torch.float32 else "trace")
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            allocate_in_stage("backward")
            return 2 * gradient

    with pytest.raises(MemoryError):
        isot.measure(lambda x: Double.apply(x), torch.randn(1, 4, dtype=torch.bfloat16))


def test_allocation_failure_in_a_reduction_raises_memory_error(monkeypatch):
    monkeypatch.setattr(TorchBackend, "to_host", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(MemoryError):
        isot.diagnose(build_mlp(1), torch.randn(2, 16))


def test_meta_model_raises():
    with pytest.raises(iso.UnsupportedModel, match="meta tensor"):
        isot.init_(build_mlp(1).to("meta"), torch.randn(2, 16))


@pytest.mark.parametrize("function", [isot.diagnose, isot.measure, isot.init_])
def test_failing_model_raises_with_layer_path(function):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(5, 4))
    expected_state = copy.deepcopy(model.state_dict())
    with pytest.raises(iso.UnsupportedModel, match="failed on x in '2'"):
        function(model, torch.randn(2, 4))
    assert_state_equal(model, expected_state)
    assert all(type(value) is nn.Parameter and value.requires_grad for value in model.parameters())


def test_writes_by_forward_are_undone():
    def embed_tokens(layers, token_ids):
        layers.call_count += 1
        return layers[0](token_ids)

    model = FunctionalModel(embed_tokens, nn.Embedding(9, 4, max_norm=0.1))
    model.layers.register_buffer("call_count", torch.zeros((), dtype=torch.long))
    expected_state = copy.deepcopy(model.state_dict())
    isot.measure(model, torch.tensor([[1, 5, 2]]))
    assert_state_equal(model, expected_state)


def test_concurrent_calls_on_one_model_do_not_interfere():
    model = nn.Sequential(*build_mlp(3), nn.BatchNorm1d(16), nn.Dropout(0.5))
    x = torch.randn(4, 16)
    expected = measure_singular_values(model, x)
    rng_state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: measure_singular_values(model, x), range(16)):
            np.testing.assert_array_equal(actual, expected)
    assert all(module.training for module in model.modules())
    assert torch.backends.cuda.flash_sdp_enabled()
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_layer_drop_is_disabled_without_changing_the_outer_module():
    class DroppingStack(nn.Sequential):
        def forward(self, x):
            return self[0](x) if self.training else super().forward(x)

    class AugmentingModel(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x) if self.training else x)

    model = AugmentingModel(nn.PReLU(), DroppingStack(nn.Linear(4, 4), nn.Linear(4, 4)))
    with TorchAdapter(model, torch.ones(2, 4), ExecutionMode.TRAINING) as adapter:
        assert adapter.trace().parameters.keys() == dict(model.named_parameters()).keys()
