import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pytest import approx

import isometry.jax as isoj


def sample_orthogonal_under_jit(seed):
    initialize = jax.jit(isoj.orthogonal(2.0), static_argnums=(1, 2))
    return initialize(jax.random.key(seed), (40, 24), jnp.float32)


def test_orthogonal_works_under_jit():
    assert np.linalg.svdvals(sample_orthogonal_under_jit(0)) == approx(2, rel=1e-5)


def test_orthogonal_depends_on_the_key():
    assert not np.allclose(sample_orthogonal_under_jit(0), sample_orthogonal_under_jit(1))


def test_a_grouped_delta_orthogonal_convolution_preserves_the_norm():
    initialize = jax.jit(isoj.delta_orthogonal(groups=2), static_argnums=(1, 2))
    conv = nnx.Conv(4, 8, (3, 3), feature_group_count=2, kernel_init=initialize, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (1, 5, 5, 4))
    assert np.linalg.norm(conv(x)) == approx(np.linalg.norm(x), rel=1e-5)


def test_a_complex_dtype_gives_a_unitary_matrix():
    unitary = np.asarray(isoj.orthogonal(2.0)(jax.random.key(0), (6, 4), jnp.complex64, None))
    np.testing.assert_allclose(unitary.conj().T @ unitary, 4 * np.eye(4), atol=1e-5)


def test_a_complex_dtype_gives_a_unitary_center_tap():
    kernel = np.asarray(isoj.delta_orthogonal(1.0, -1, jnp.complex64)(jax.random.key(0), (3, 4, 6)))
    np.testing.assert_allclose(kernel[1] @ kernel[1].conj().T, np.eye(4), atol=1e-5)
    assert kernel.imag.any()
