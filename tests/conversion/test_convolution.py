"""`describe` on convolutional networks."""

from functools import cache

import pytest
import torch
from pytest import approx
from torch import nn

import isometry as iso
import isometry.torch as isot

CHANNEL_COUNT = 48
parametrize_paddings = pytest.mark.parametrize("padding", ["zeros", "circular"])


def create_cnn(*norms, **options):
    """Return three 3 x 3 convolutions with `options`, each followed by `norms` and a tanh."""
    torch.manual_seed(0)
    options = {"padding": 1} | options
    convolutions = [nn.Conv2d(CHANNEL_COUNT, CHANNEL_COUNT, 3, **options) for _ in range(3)]
    model = nn.Sequential()
    for convolution in convolutions:
        nn.init.kaiming_normal_(convolution.weight)
        model.extend([convolution, *norms, nn.Tanh()])
    return model


@cache
def describe_padded_cnn(padding):
    """Return a model with the mode `padding`, its input and its network."""
    model = create_cnn(padding_mode=padding)
    x = torch.randn(1, CHANNEL_COUNT, 4, 5)
    return model, x, isot.describe(model, x)


@cache
def describe_batch_norm_cnn():
    """Return a model with an untrained BatchNorm, its input and its network."""
    model = create_cnn(nn.BatchNorm2d(CHANNEL_COUNT, eps=1e-3))
    x = torch.randn(8, CHANNEL_COUNT, 3, 3)
    return model, x, isot.describe(model, x)


@parametrize_paddings
def test_the_image_size_is_identified(padding):
    *_, network = describe_padded_cnn(padding)
    assert network.pixels == (4, 5)


@parametrize_paddings
def test_the_padding_mode_is_identified(padding):
    *_, network = describe_padded_cnn(padding)
    assert network.layers[0].padding == padding


@parametrize_paddings
def test_the_prediction_matches_a_cnn(padding):
    model, x, network = describe_padded_cnn(padding)
    assert iso.compare(iso.predict(network), isot.measure(model, x)).ks < 0.03


def test_an_untrained_batch_norm_sets_the_batch_size():
    *_, network = describe_batch_norm_cnn()
    assert network.batch == 8


def test_the_epsilon_of_a_batch_norm_is_fitted():
    *_, network = describe_batch_norm_cnn()
    assert network.layers[0].norm.eps == approx(1e-3, rel=0.01)


def test_the_predicted_log_mean_matches_a_cnn_with_batch_norm():
    model, x, network = describe_batch_norm_cnn()
    assert iso.predict(network).log_mean == approx(isot.measure(model, x).log_mean, abs=0.1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"stride": 2}, "strided"),
        ({"padding": 0}, "changes the size"),
        ({"padding_mode": "reflect"}, "neither zeros nor circular"),
        ({"groups": 2}, "each group"),
    ],
)
def test_the_error_names_an_unsupported_convolution(options, reason):
    with pytest.raises(iso.UnsupportedModel, match=f"'0'.*{reason}"):
        isot.describe(create_cnn(**options), torch.randn(1, CHANNEL_COUNT, 8, 8))
