"""The in-place initializers and `gain`."""

import pytest
import torch
from pytest import approx
from torch import nn

import isometry.torch as isot

SHAPES = [(5, 5), (300, 200), (100, 40, 3, 3)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.bfloat16, 1e-2)])
def test_orthogonal_sets_singular_values_to_gain(shape, dtype, tolerance):
    weight = nn.Parameter(torch.empty(shape, dtype=dtype))
    assert isot.orthogonal_(weight, 2.0, torch.Generator().manual_seed(0)) is weight
    singular_values = torch.linalg.svdvals(weight.detach().double().flatten(1)).numpy()
    assert singular_values == approx(2, rel=tolerance)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_orthogonal_samples_only_from_its_generator_argument(shape, dtype):
    rng_state = torch.get_rng_state()
    first, second = (
        isot.orthogonal_(torch.empty(shape, dtype=dtype), 2.0, torch.Generator().manual_seed(0))
        for _ in range(2)
    )
    assert torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_orthogonal_samples_both_determinant_signs():
    signs = {round(float(torch.det(isot.orthogonal_(torch.empty(200, 200))))) for _ in range(12)}
    assert signs == {-1, 1}


def test_orthogonal_rejects_vector():
    with pytest.raises(ValueError, match="2 axes"):
        isot.orthogonal_(torch.empty(3))


def test_delta_orthogonal_scales_norm_by_gain():
    layer, x = nn.Conv2d(4, 12, 3, padding=1, groups=2, bias=False), torch.randn(1, 4, 5, 5)
    isot.delta_orthogonal_(layer.weight, 3.0, groups=2)
    assert float(layer(x).detach().norm()) == approx(3 * float(x.norm()), rel=1e-5)


def test_gain_accepts_module_with_parameters():
    assert isot.gain(nn.PReLU(init=0.5)) == approx(nn.init.calculate_gain("leaky_relu", 0.5))
