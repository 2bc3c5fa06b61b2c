"""J v through a custom attention kernel that has neither float64 nor a second derivative."""

import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn import functional as F

import isometry as iso
import isometry.torch as isot

from support.attention import CustomKernel, sample_input
from support.torch_reference import FunctionalModel


def create_model(compute_attention, dtype):
    def forward(layers, x):
        hidden = layers[0](x)
        return x + layers[1](compute_attention(hidden.to(dtype)).to(x.dtype))

    torch.manual_seed(0)
    return FunctionalModel(forward, nn.Linear(8, 8), nn.Linear(8, 8))


def create_builtin_model():
    return create_model(lambda x: F.scaled_dot_product_attention(x, x, x), torch.float32)


X = sample_input((1, 1, 4, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_diagnosis_through_a_custom_kernel_has_the_right_spread(dtype):
    report = isot.diagnose(create_model(CustomKernel.apply, dtype), X)
    assert report.spread == approx(isot.diagnose(create_builtin_model(), X).spread, rel=0.03)


def test_lanczos_through_a_single_precision_kernel_has_the_right_spread():
    spectrum = isot.measure(create_model(CustomKernel.apply, torch.float32), X, method="lanczos")
    expected = isot.measure(create_builtin_model(), X, method="lanczos")
    assert spectrum.spread == approx(expected.spread, rel=1e-3)


def test_lanczos_rejects_a_half_precision_kernel():
    with pytest.raises(iso.UnsupportedModel, match="only in half precision"):
        isot.measure(create_model(CustomKernel.apply, torch.bfloat16), X, method="lanczos")
