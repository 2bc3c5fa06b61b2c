import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import isometry.jax as isoj


class RematModel(nnx.Module):
    """Runs its first layer inside `remat`, and takes a PRNG key for dropout."""

    def __init__(self, rngs):
        self.first = nnx.Linear(8, 8, rngs=rngs)
        self.second = nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x, key):
        hidden = jnp.tanh(nnx.remat(lambda layer, x: layer(x))(self.first, x))
        return self.second(hidden * jax.random.bernoulli(key, 0.9, hidden.shape))


@pytest.mark.parametrize("create_key", [jax.random.key, jax.random.PRNGKey])
def test_a_model_that_takes_a_prng_key_is_initialized(create_key):
    model = RematModel(nnx.Rngs(0))
    arguments = jax.random.normal(jax.random.key(0), (16, 8)), create_key(1)
    report = isoj.init_(model, arguments, seed=0)
    assert report.verdict == "healthy"
    assert 0.7 < jnp.mean(model(*arguments) ** 2) < 1.4


def test_a_layer_inside_remat_keeps_its_name():
    arguments = jax.random.normal(jax.random.key(0), (16, 8)), jax.random.key(1)
    report = isoj.diagnose(RematModel(nnx.Rngs(0)), arguments)
    assert [layer.name for layer in report.layers] == ["first", "second"]
