"""A `shard_map` body is read as the computation on whole arrays. An abstract mesh suffices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from pytest import approx

from isometry.jax.backend import JaxBackend
from isometry.jax.shard_map import ShardDependentError, create_global_jaxpr

MESH = jax.sharding.AbstractMesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
X, FIRST, SECOND = np.random.default_rng(0).standard_normal((3, 16, 16), "float32") / 2
DATA_PARALLEL = P("data"), P(), P()
TENSOR_PARALLEL = P("data"), P(None, "model"), P("model")


def evaluate_globally(body, in_specs, out_spec=P("data")):  # noqa: B008
    function = jax.shard_map(body, mesh=MESH, in_specs=in_specs, out_specs=out_spec)
    [equation] = jax.make_jaxpr(function)(X, FIRST, SECOND).eqns
    backend = JaxBackend()
    jaxpr = create_global_jaxpr(equation, backend)
    return np.asarray(backend.run_program(jax.extend.core.jaxpr_as_fun(jaxpr), X, FIRST, SECOND)[0])


def apply_mlp(x, first, second):
    return jax.nn.relu(x @ first) @ second


def apply_attention(x, first, second):
    tokens = (x @ first).reshape(len(x), 4, 4)
    logits = jnp.where(jnp.tri(4, dtype=bool), tokens @ tokens.mT, -jnp.inf)
    return (jax.nn.softmax(logits) @ tokens).reshape(x.shape)[:, ::-1] @ second


def apply_lookup(x, first, second):
    halves = jnp.split(first[jnp.argmax(jnp.ones(3)) + (x[:, 0] > 0)], 2, axis=1)
    return jnp.concatenate(halves[::-1], axis=1) @ second


def apply_scan(x, first, second):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), x), x, jnp.stack([first, second]))[1].sum(0)


def apply_convolution(x, first, second):
    features = lax.conv(x.reshape(-1, 4, 4), first.reshape(16, 4, 4), (1,), "SAME")
    return lax.reduce_window(features, 0.0, lax.add, (1, 1, 4), (1, 1, 4), "VALID")[..., 0]


@pytest.mark.parametrize("body", [apply_attention, apply_lookup, apply_scan, apply_convolution])
@jax.default_matmul_precision("highest")  # a GPU would use TF32
def test_a_data_parallel_body_equals_itself_on_the_whole_batch(body):
    expected = np.asarray(JaxBackend().run_program(body, X, FIRST, SECOND))
    assert evaluate_globally(body, DATA_PARALLEL) == approx(expected, abs=1e-5)


def apply_gathered_mlp(x, *weights):
    return apply_mlp(x, *(lax.all_gather(weight, "data", tiled=True) for weight in weights))


def apply_scattered_mlp(*arrays):
    return lax.psum_scatter(apply_mlp(*arrays), "model", scatter_dimension=1, tiled=True)


@pytest.mark.parametrize(
    "arguments",
    [
        (lambda *arrays: lax.psum(apply_mlp(*arrays), "model"), TENSOR_PARALLEL),
        (apply_scattered_mlp, TENSOR_PARALLEL, P("data", "model")),
        (apply_gathered_mlp, (P("data"),) * 3),
    ],
)
def test_collectives_give_the_unsharded_layers(arguments):
    assert evaluate_globally(*arguments) == approx(np.maximum(X @ FIRST, 0) @ SECOND, abs=1e-5)


def test_a_mean_of_local_means_is_the_batch_mean():
    centered = evaluate_globally(lambda x, *_: x - lax.pmean(x.mean(0), "data"), DATA_PARALLEL)
    assert centered == approx(X - X.mean(0), abs=1e-6)


@pytest.mark.parametrize(
    "arguments",
    [
        (lambda x, *_: x - x.mean(0), DATA_PARALLEL),
        (lambda x, *_: x[::-1], DATA_PARALLEL),
        (lambda x, first, _: x + first[:8], DATA_PARALLEL),
        (lambda x, *_: x * lax.axis_index("data"), DATA_PARALLEL),
        (lambda x, *_: lax.ppermute(x, "data", [(0, 1), (1, 0)]), DATA_PARALLEL),
        (lambda x, *_: lax.psum(x, "data"), DATA_PARALLEL, P()),
        (lambda *arrays: lax.psum(jnp.tanh(apply_mlp(*arrays)), "model"), TENSOR_PARALLEL),
    ],
)
def test_a_body_that_depends_on_the_shards_is_rejected(arguments):
    with pytest.raises(ShardDependentError):
        evaluate_globally(*arguments)
