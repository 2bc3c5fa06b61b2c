"""A replay in a higher precision computes the same function as the model."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pytest import approx

import isometry.jax as isoj
from isometry.graph.replay import Replay
from isometry.jax.adapter import JaxAdapter


@jax.custom_vjp
def multiply_by_two(x):
    return 2 * x


multiply_by_two.defvjp(lambda x: (2 * x, None), lambda _, gradient: (2 * gradient,))


def run_ill_conditioned_scan(x):
    """Scale `x` in a scan whose singular values, (2 * 1e-3)^3 and (2 * 1.5)^3, require float64."""
    scales = np.full((3, 40), 1.5, "float32")
    scales[:, 0] = 1e-3
    return jax.lax.scan(lambda x, scale: (multiply_by_two(x) * scale, None), x, scales)[0]


def test_a_custom_derivative_in_a_scan_is_measured_exactly():
    spectrum = isoj.measure(run_ill_conditioned_scan, jnp.ones((1, 40)))
    assert spectrum.singular_values.values[[0, -1]] == approx([8e-9, 27], rel=1e-5)


def test_a_custom_derivative_in_a_scan_is_measured_by_lanczos():
    spectrum = isoj.measure(run_ill_conditioned_scan, jnp.ones((1, 40)), method="lanczos")
    assert spectrum.largest == approx(27, rel=1e-5)


def test_float64_is_disabled_again_after_a_call():
    isoj.measure(run_ill_conditioned_scan, jnp.ones((1, 40)))
    assert not jax.config.jax_enable_x64
    assert jnp.ones(1).dtype == jnp.float32


def create_bfloat16_layer():
    layer = nnx.Linear(8, 8, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    return layer, jnp.ones((1, 8), jnp.bfloat16)


def test_bfloat16_is_measured_in_higher_precision():
    layer, x = create_bfloat16_layer()
    expected = np.sort(np.linalg.svdvals(np.asarray(layer.kernel[...], float)))
    assert isoj.measure(layer, x).singular_values.values == approx(expected, rel=1e-3)


def test_bfloat16_parameters_keep_their_dtype():
    layer, x = create_bfloat16_layer()
    isoj.init_(layer, x, seed=0)
    assert layer.kernel.dtype == jnp.bfloat16


def test_a_recurrent_layer_with_a_float32_initial_state_is_diagnosed():
    model = nnx.RNN(nnx.GRUCell(3, 4, rngs=nnx.Rngs(0)))
    x = jax.random.normal(jax.random.key(0), (2, 3, 3))
    assert isoj.diagnose(model, x).verdict == "healthy"


def test_a_float32_constant_is_promoted():
    kernel = jnp.diag(jnp.array([2.0, 1e-9]))[..., None]
    spectrum = isoj.measure(lambda x: jax.lax.conv(x, kernel, (1,), "SAME"), jnp.ones((1, 2, 1)))
    assert spectrum.singular_values.values == approx([1e-9, 2], rel=1e-6, abs=0)


def test_random_numbers_are_those_of_the_models_precision():
    def scale_randomly(x):
        return x * jnp.exp(8 * jax.random.normal(jax.random.key(0), (6,)))

    x = jnp.ones((1, 6))
    expected = np.sort(scale_randomly(x)[0])
    assert isoj.measure(scale_randomly, x).singular_values.values == approx(expected)


def test_a_linear_solve_is_not_promoted_like_a_custom_derivative():
    matrix, x = np.diag(np.float32([2, 4])), np.ones((1, 2), "float32")
    graph = JaxAdapter(lambda x: jnp.linalg.solve(matrix, x.T), x).trace()
    assert Replay(graph, "float64").evaluate_to_numpy(graph.outputs[0]).ravel() == approx(
        [0.5, 0.25]
    )


def test_a_callback_receives_the_dtype_that_it_was_traced_with():
    x = np.ones((1, 2), "float32")
    graph = JaxAdapter(lambda x: jax.pure_callback(np.negative, x, x), x).trace()
    assert Replay(graph, "float64").evaluate_to_numpy(graph.outputs[0]) == approx(-x)


def test_strict_promotion_settings_are_accepted():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert isoj.measure(lambda x: 5 * x, np.ones((1, 7), "float32")).largest == approx(5)
