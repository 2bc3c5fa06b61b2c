"""A stem that feeds a norm is fitted to the patches of the input."""

import math

import torch
from pytest import approx
from torch import nn

import isometry.torch as isot


def test_stem_whitens_smooth_images():
    model = nn.Sequential(nn.Conv2d(1, 18, 3), nn.BatchNorm2d(18), nn.ReLU(), nn.Conv2d(18, 4, 1))
    x = torch.randn(8, 1, 40, 40).unfold(2, 3, 1).unfold(3, 3, 1).mean((-1, -2))
    isot.init_(model, x, seed=0)
    input_singular_values = torch.linalg.svdvals(nn.functional.unfold(x, 3).mT.flatten(0, 1))
    assert input_singular_values[0] / input_singular_values[-1] > 6
    regularization = 0.03 * input_singular_values.square().mean()
    expected_condition = math.sqrt(1 + regularization / input_singular_values[-1] ** 2)
    singular_values = torch.linalg.svdvals(model[0](x).movedim(1, -1).flatten(0, 2))[:9]
    assert (singular_values[0] / singular_values[-1]).item() == approx(expected_condition, rel=0.1)
