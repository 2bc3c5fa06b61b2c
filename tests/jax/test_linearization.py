"""Jacobian products in JAX: their values, and the residuals that they keep."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from isometry.jax.backend import JaxBackend

SIZE = 512  # large enough for the products to be rewritten on a CPU


@pytest.fixture(scope="module")
def weight():
    values = np.random.default_rng(0).standard_normal((SIZE, SIZE), "float32")
    return jax.device_put(values.astype(jnp.bfloat16))


@pytest.fixture(scope="module")
def linearization(weight):
    point = jax.device_put(np.ones((1, SIZE), "float32"))
    return JaxBackend().linearize(lambda x: x @ weight.astype("float32").T, point)


@pytest.mark.parametrize("name", ["vjp", "jvp"])
def test_product_with_a_transposed_weight_is_exact(weight, linearization, name):
    matrix = np.asarray(weight).astype("float32")
    products = getattr(linearization, name)(jax.device_put(np.eye(2, SIZE, dtype="float32")))
    np.testing.assert_array_equal(products, (matrix if name == "vjp" else matrix.T)[:2])


def test_residuals_contain_no_copy_of_the_weight(weight, linearization):
    [residual] = jax.tree.leaves(linearization._vjp)
    assert residual is weight
