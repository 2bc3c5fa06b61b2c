"""A new layer type needs only one registered rule in the theory."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from pytest import approx

import isometry as iso
from isometry.network.layers import Layer
from isometry.theory.finite_width.parts import build_scaling_part
from isometry.theory.rules.base import LayerRule, register_rule

FACTOR = 1.5
DEPTH = 6


@dataclass(frozen=True)
class Scale(Layer):
    """Multiplication by a constant `factor`."""

    factor: float


@register_rule(Scale)
class ScaleRule(LayerRule[Scale]):
    is_diagonal = True

    def build_step(self, layer, context):
        log_gain = 2 * math.log(layer.factor)

        def propagate_moments(moments, count):
            context.factors.log_gains.append(count * log_gain)
            return moments._replace(log_mean_square=moments.log_mean_square + log_gain)

        return propagate_moments

    def build_parts(self, layer, context, moments):
        return [build_scaling_part(context.width, moments.normalized_mean, layer.factor)]


def build_scaled_network(dense_layer):
    return iso.Network([iso.Repeat([dense_layer, Scale(FACTOR)], DEPTH)])


def test_predict_scales_the_fuss_catalan_law():
    spectrum = iso.predict(build_scaled_network(iso.Dense(weights="gaussian")))
    gain = FACTOR ** (2 * DEPTH)
    assert spectrum.log_mean == approx(math.log(gain))
    assert spectrum.spread == approx(DEPTH)
    upper_edge = (DEPTH + 1) ** (DEPTH + 1) / DEPTH**DEPTH
    assert spectrum.eigenvalues.support()[1] == approx(gain * upper_edge)


def test_predict_at_a_width_scales_an_isometry():
    spectrum = iso.predict(build_scaled_network(iso.Dense()), width=16)
    assert spectrum.typical == approx(np.full(16, DEPTH * math.log(FACTOR)), abs=1e-7)
    assert spectrum.scatter == approx(np.zeros(16), abs=1e-7)


def test_predict_at_a_width_matches_the_factor_folded_into_the_weights():
    layer = iso.Dense(None, "tanh", weights="gaussian")
    actual = iso.predict(iso.Network([iso.Repeat([Scale(FACTOR), layer], DEPTH)]), width=16)
    expected = iso.predict(iso.mlp(DEPTH, "tanh", weights="gaussian", sigma_w=FACTOR), width=16)
    assert actual.typical == approx(expected.typical, abs=1e-2)
    assert actual.scatter == approx(expected.scatter, rel=1e-2)


def test_propagate_multiplies_the_mean_square_at_each_layer():
    result = iso.propagate(build_scaled_network(iso.Dense()), correlation=0.3)
    log_gains = 2 * math.log(FACTOR) * np.arange(1, DEPTH + 1)
    assert result.log_power == approx(log_gains)
    assert result.log_mean == approx(log_gains)
    assert result.chi == approx(FACTOR**2)
    assert result.correlation == approx(0.3)


def test_masks_around_a_diagonal_layer_merge_into_one_mask():
    layers = [Scale(FACTOR), iso.Dropout(0.2), Scale(FACTOR), iso.Dropout(0.5), iso.Dense()]
    spectrum = iso.predict(iso.Network(layers))
    keep_probability = 0.8 * 0.5
    assert spectrum.log_mean == approx(math.log(FACTOR**4 / keep_probability))
    assert spectrum.spread == approx(1 / keep_probability - 1)


def test_layer_without_a_rule_is_rejected():
    class UnregisteredLayer(Layer):
        pass

    with pytest.raises(iso.InvalidNetwork, match="no rule for the layer type UnregisteredLayer"):
        iso.predict(iso.Network([iso.Dense(), UnregisteredLayer()]))
