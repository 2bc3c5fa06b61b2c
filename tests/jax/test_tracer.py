import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import isometry as iso
import isometry.jax as isoj
from isometry.graph.primitives import Contract
from isometry.jax.adapter import JaxAdapter

RNG = np.random.default_rng(0)
WEIGHT = RNG.standard_normal((8, 8), "float32") / 3
X = RNG.standard_normal((4, 8), "float32")


def apply_with_reference(weight, x):
    reference = jax.new_ref(x)
    reference[...] = jnp.tanh(reference[...] @ weight)
    reference[:, :2] *= 3.0
    return jax.freeze(reference)


@pytest.mark.parametrize("apply", [apply_with_reference, jax.jit(apply_with_reference)])
def test_writes_to_a_reference_are_part_of_the_jacobian(apply):
    derivatives = (1 - np.tanh(X[0] @ WEIGHT) ** 2) * np.r_[3, 3, np.ones(6)]
    expected = np.sort(np.linalg.svdvals(WEIGHT * derivatives))
    spectrum = isoj.measure(WEIGHT, X[:1], apply=apply)
    assert spectrum.singular_values.values == approx(expected, rel=1e-3)


def test_a_reference_from_outside_the_model_is_rejected():
    reference = jax.new_ref(WEIGHT)
    with pytest.raises(iso.UnsupportedModel, match="created outside"):
        isoj.measure(lambda x: x @ reference[...], X)


def test_products_are_traced_at_the_highest_precision():
    graph = JaxAdapter(WEIGHT, X, jax.jit(lambda weight, x: x @ weight)).trace()
    [product] = (node for node in graph.nodes if isinstance(node.primitive, Contract))
    assert product.call.equation.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2
