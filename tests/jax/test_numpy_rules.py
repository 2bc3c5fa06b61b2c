"""Each NumPy rule gives the result of XLA."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from isometry.jax.programs import run_program

from support.jax_compilations import count_compilations

X = np.random.default_rng(0).standard_normal((3, 4), "float32")
INTEGERS = np.array([[-7, 7, 2, 0], [5, -9, 1, 3], [8, 2, -1, -4]], "int32")
SPECIAL_VALUES = np.array([np.nan, np.inf, -np.inf, 3e9, -2.7, -0.0], "float32")
FUNCTIONS = {
    "activations": lambda x, n: [jax.nn.gelu(x, False), jax.nn.silu(x), jax.nn.softplus(x)],
    "derivative": lambda x, n: jax.grad(lambda x: jnp.tanh(jax.nn.elu(x)).sum())(x),
    "powers": lambda x, n: [x**-2, abs(x) ** x, lax.rsqrt(x), lax.erf_inv(x / 4), jnp.exp2(x)],
    "integers": lambda x, n: [lax.div(n, -2), lax.rem(n, 3), lax.shift_right_logical(n, 28), ~n],
    "zero_divisor": lambda x, n: [lax.div(n, n[::-1]), lax.rem(n, n[::-1])],
    "casts": lambda x, n: [(SPECIAL_VALUES + x[0, 0]).astype("int32"), n.astype(bool)],
    "selection": lambda x, n: [lax.select_n(n % 3, x, -x, 2 * x), lax.clamp(-0.5, x, 0.5)],
    "reductions": lambda x, n: [x.var(0), x.max(1), (n > 0).any(0), x.argmin(1), x.cumsum(1)],
    "reverse_cumsum": lambda x, n: lax.cumsum(n, 1, reverse=True),
    "contraction": lambda x, n: jnp.einsum("abc,cad->dba", x.reshape(2, 3, 2), x.reshape(2, 2, 3)),
    "views": lambda x, n: [x[::-1, 1::2], jnp.tile(x, (2, 1)), lax.reshape(x, (2, 6), (1, 0))],
    "splits": lambda x, n: [*jnp.split(x, [1], 1), *jnp.unstack(x), jnp.stack([x, -x], 1)],
    "padding": lambda x, n: lax.pad(x, 5.0, [(1, -1, 1), (-2, 2, 0)]),
    "windows": lambda x, n: lax.dynamic_update_slice(
        x, lax.dynamic_slice(x, n[2, :2], (2, 2)), n[0, 1:3]
    ),
    "gather": lambda x, n: [jnp.take(x, n, axis=1), x[n], x[n % 3, n % 4]],
    "batched_gather": lambda x, n: jnp.take_along_axis(x, n, axis=1),
    "rounding": lambda x, n: [jnp.round(n / 2), lax.round(n / 2), lax.round(x)],
    "sorting": lambda x, n: [jnp.argsort(n % 3, 0), *lax.sort([n % 2, x, n], num_keys=2)],
    "diagonal": lambda x, n: jnp.diagonal(x[:, :3]),
    "iota": lambda x, n: jnp.tril(x),
}


@cache
def compute_with_xla():
    compute_all = jax.jit(lambda x, n: {name: f(x, n) for name, f in FUNCTIONS.items()})
    return compute_all(X, INTEGERS)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="arrays stay on an accelerator")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_small_program_equals_xla_without_compiling(name):
    with count_compilations() as compilations:
        results = run_program(FUNCTIONS[name], X, INTEGERS)
    assert not compilations
    for actual, expected in zip(
        *map(jax.tree.leaves, (results, compute_with_xla()[name])), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)
