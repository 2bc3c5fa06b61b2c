"""A new layer type needs only its definition and its rules, as `Bottleneck` shows."""

import json
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest

import isometry as iso
from isometry.network.layers import LAYER_TYPES, WeightedLayer
from isometry.simulation.rules import simulate_layer


@pytest.fixture
def bottleneck_type():
    """A layer type that is registered for the duration of one test."""
    with patch.dict(LAYER_TYPES):

        @dataclass(frozen=True)
        class Bottleneck(WeightedLayer):
            type_name = "bottleneck"
            format_version = 3

            width: int
            sigma_w: float = 1.0

        @simulate_layer.register
        def simulate_bottleneck(layer: Bottleneck, state):
            state.apply_affine(iso.Dense(layer.width, sigma_w=layer.sigma_w))
            state.apply_activation(iso.activation("tanh"))

        yield Bottleneck


def build_network(layer, **options):
    return iso.Network([iso.Repeat(layer, 2), iso.Dense()], input_width=8, **options)


@pytest.mark.parametrize("file_name", ["net.toml", "net.json"])
def test_new_layer_type_loads_equal_after_saving(bottleneck_type, tmp_path, file_name):
    network = build_network(bottleneck_type(4, sigma_w=2.0))
    iso.save(network, tmp_path / file_name)
    assert iso.load(tmp_path / file_name) == network


def test_new_layer_type_sets_the_format_version(bottleneck_type, tmp_path):
    iso.save(build_network(bottleneck_type(4)), tmp_path / "net.json")
    assert json.loads((tmp_path / "net.json").read_text())["format_version"] == 3


def test_new_layer_type_counts_toward_the_depth(bottleneck_type):
    assert build_network(bottleneck_type(4)).depth == 3


def test_new_layer_type_scales_with_the_input_width(bottleneck_type):
    scaled_network = build_network(bottleneck_type(4)).at_width(16)
    assert scaled_network.layers[0].layers == (bottleneck_type(8),)


def test_new_layer_type_is_subject_to_width_validation(bottleneck_type):
    with pytest.raises(iso.InvalidNetwork, match="maps width 8 to 4"):
        build_network(iso.Residual(bottleneck_type(4)))


@pytest.mark.parametrize("tokens", [None, 3])
def test_new_layer_type_is_simulated_by_its_one_rule(bottleneck_type, tokens):
    actual, expected = (
        iso.simulate(build_network(layer, tokens=tokens), width=12, seed=0)
        for layer in (bottleneck_type(4, sigma_w=2.0), iso.Dense(4, "tanh", sigma_w=2.0))
    )
    np.testing.assert_array_equal(actual.trials, expected.trials)


def test_subclass_without_a_type_name_cannot_be_saved(tmp_path):
    class UnnamedDense(iso.Dense):
        pass

    with pytest.raises(iso.InvalidNetwork, match="UnnamedDense cannot be saved"):
        iso.save(iso.Network(UnnamedDense()), tmp_path / "net.json")
