"""Checks sharded arrays on four CPU devices, and that `isometry.jax` does not import Flax.

The device count is fixed at startup, so this runs as a script in its own process.
"""

import sys
from contextlib import contextmanager
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType, NamedSharding

import isometry.jax as isoj
from isometry.graph.replay import Replay
from isometry.jax import programs
from isometry.jax.adapter import JaxAdapter

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
RNG = np.random.default_rng(0)
WEIGHTS = [RNG.standard_normal((16, 16), "float32") / 9 for _ in range(3)]
X = RNG.standard_normal((8, 16), "float32")


def apply_layers(weights, x, multiply=jnp.matmul):
    for weight in weights:
        x = jnp.tanh(multiply(x, weight))
    return x


@contextmanager
def forbid_gathered_weights():
    """Assert that no program reads a model's weight from a single device."""
    run_executable = programs._Executable.__call__

    def check_inputs(executable, inputs, *options):
        for array in inputs:
            if np.shape(array) == WEIGHTS[0].shape and isinstance(array, jax.Array):
                is_weight = any(np.array_equal(array, weight) for weight in WEIGHTS)
                assert not (is_weight and array.sharding.is_fully_replicated)
        return run_executable(executable, inputs, *options)

    with mock.patch.object(programs._Executable, "__call__", check_inputs):
        yield


def check_mesh(axis_type, expected_weights):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type, axis_type))
    row_sharding = NamedSharding(mesh, P("data"))
    column_sharding = NamedSharding(mesh, P(None, "model"))

    def multiply_sharded(x, weight):
        if axis_type == AxisType.Explicit:
            return jnp.dot(x, weight, out_sharding=P("data", "model"))
        return jax.lax.with_sharding_constraint(x @ weight, P("data", "model"))

    apply = partial(apply_layers, multiply=multiply_sharded)
    weights, x = jax.device_put(WEIGHTS, column_sharding), jax.device_put(X, row_sharding)
    expected_report = isoj.diagnose(WEIGHTS, X, apply=apply_layers)
    expected_spectrum = isoj.measure(WEIGHTS, X, apply=apply_layers)
    with jax.set_mesh(mesh), forbid_gathered_weights():
        assert (
            abs(isoj.diagnose(weights, x, apply=apply).log_mean - expected_report.log_mean) < 1e-4
        )
        assert (
            abs(isoj.measure(weights, x, apply=apply).log_mean - expected_spectrum.log_mean) < 1e-4
        )
        new_weights, _ = isoj.init(weights, x, apply=apply, seed=0)
        monitor = isoj.monitor(new_weights, every=2, apply=apply)
        assert "update/0" in (monitor(1) or monitor(2, x))
        if axis_type == AxisType.Explicit:
            matrix = isoj.orthogonal()(jax.random.key(0), (8, 8), None, column_sharding)
            assert matrix.sharding == column_sharding
    assert [weight.sharding for weight in new_weights] == [column_sharding] * 3
    np.testing.assert_allclose(new_weights, expected_weights, atol=1e-5)
    check_nested_jaxprs(mesh, weights[0], x)
    generator = JaxAdapter(weights, x, apply).backend.create_generator(0)
    probes = generator.sample_signs((2, 2**14), jnp.int8)
    assert probes.sharding.shard_shape(probes.shape) == (2, 2**13)


def check_nested_jaxprs(mesh, weight, x):
    """Check a replay of a custom derivative, a conditional, and a readable and an opaque map."""

    def apply_model(weight, x):
        specs = {"in_specs": (P("data"), P(None, "model")), "out_specs": P("data", "model")}
        x = jax.nn.relu(jax.shard_map(lambda x, w: jax.nn.relu(x @ w) - 0.1, **specs)(x, weight))
        x = jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x)
        return jax.shard_map(lambda x: x[::-1], in_specs=P("data"), out_specs=P("data"))(
            x if mesh.auto_axes else jax.sharding.reshard(x, P("data"))
        )

    with jax.set_mesh(mesh):
        adapter = JaxAdapter(weight, x, apply_model)
    graph = adapter.trace()
    [output] = Replay(graph).evaluate(graph.outputs)
    expected = np.sin(np.maximum(X @ WEIGHTS[0] - 0.1, 0)).reshape(2, 4, 16)[:, ::-1]
    np.testing.assert_allclose(output, expected.reshape(X.shape), atol=1e-5)
    assert output.sharding.shard_shape(X.shape)[0] == len(X) // 2
    assert [node.operation for node in graph.nodes].count("shard_map") == 1
    assert "since rev in it" in adapter.notes[0]


def check_sharded_stem():
    """Check that `init` whitens a convolution whose kernel is sharded by output channel."""

    def apply_stem(kernels, x):
        for kernel in kernels:
            x = jax.lax.conv(x, kernel, (1, 1), "SAME")
            x = jax.nn.relu(jax.nn.standardize(x, (0, 2, 3)))
        return x

    mesh = jax.make_mesh((4,), ("model",), (AxisType.Auto,))
    sharding = NamedSharding(mesh, P("model", None, None, None))
    shapes = (8, 3, 3, 3), (8, 8, 1, 1)
    kernels = [jax.device_put(RNG.standard_normal(shape, "float32"), sharding) for shape in shapes]
    x = RNG.standard_normal((8, 3, 8, 8), "float32")
    new_kernels, report = isoj.init(kernels, x, apply=apply_stem, seed=0)
    assert "whitens" in str(report.plan)
    assert [kernel.sharding for kernel in new_kernels] == [sharding] * 2


if __name__ == "__main__":
    unsharded_weights, _ = isoj.init(WEIGHTS, X, apply=apply_layers, seed=0)
    check_mesh(AxisType.Auto, unsharded_weights)
    check_mesh(AxisType.Explicit, unsharded_weights)
    check_sharded_stem()
    assert "flax" not in sys.modules
