"""One tanh network gives the same results in PyTorch and in each JAX model library."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from pytest import approx

import isometry as iso
import isometry.jax as isoj
import isometry.torch as isot

DEPTH, WIDTH = 12, 32
RNG = np.random.default_rng(0)
WEIGHTS = (0.4 * RNG.standard_normal((DEPTH, WIDTH, WIDTH)) / WIDTH**0.5).astype("float32")
X = RNG.standard_normal((16, WIDTH)).astype("float32")


class ModelVariant(NamedTuple):
    model: object
    apply: object
    fourth_layer_name: str

    def call_api(self, name, x):
        """Call the function `name` of the model's framework on the NumPy batch `x`."""
        if isinstance(self.model, torch.nn.Module):
            return getattr(isot, name)(self.model, torch.tensor(x))
        return getattr(isoj, name)(self.model, x, apply=self.apply)


def create_dict_model():
    def apply_layers(tree, x):
        for layer in tree["layers"]:
            x = jax.checkpoint(lambda x, weight: jnp.tanh(x @ weight))(x, layer["w"])
        return x

    tree = {"layers": [{"w": jnp.asarray(weight)} for weight in WEIGHTS]}
    return ModelVariant(tree, jax.jit(apply_layers), "layers.3")


def create_scan_model():
    def apply_layers(tree, x):
        return jax.lax.scan(lambda x, layer: (jnp.tanh(x @ layer["w"]), None), x, tree["layers"])[0]

    return ModelVariant({"layers": {"w": jnp.asarray(WEIGHTS)}}, apply_layers, "layers.3")


def create_equinox_model():
    options = {"final_activation": jnp.tanh, "use_bias": False, "use_final_bias": False}
    model = eqx.nn.MLP(WIDTH, WIDTH, WIDTH, DEPTH - 1, jnp.tanh, key=jax.random.key(0), **options)
    weights = list(jnp.asarray(WEIGHTS).mT)
    model = eqx.tree_at(lambda mlp: [layer.weight for layer in mlp.layers], model, weights)
    return ModelVariant(model, lambda model, x: jax.vmap(model)(x), "layers.3")


def create_linen_model():
    layers = (linen.Dense(WIDTH, use_bias=False) for _ in WEIGHTS)
    model = linen.Sequential([module for layer in layers for module in (layer, jnp.tanh)])
    parameters = {
        f"layers_{2 * index}": {"kernel": jnp.asarray(weight)}
        for index, weight in enumerate(WEIGHTS)
    }
    return ModelVariant({"params": parameters}, model.apply, "params.layers_6")


class ScannedLayers(nnx.Module):
    def __init__(self):
        self.layers = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=nnx.Rngs(0))
        self.layers.kernel = nnx.Param(jnp.asarray(WEIGHTS))

    def __call__(self, x):
        step = nnx.remat(lambda layer, x: jnp.tanh(layer(x)))
        return nnx.scan(step, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.layers, x)


def create_nnx_model():
    return ModelVariant(ScannedLayers(), None, "layers.3")


def create_torch_model():
    layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in WEIGHTS]
    for layer, weight in zip(layers, WEIGHTS, strict=True):
        layer.weight.data = torch.tensor(weight.T)
    modules = (module for layer in layers for module in (layer, torch.nn.Tanh()))
    return ModelVariant(torch.nn.Sequential(*modules), None, "6")


JAX_FACTORIES = [
    create_dict_model,
    create_scan_model,
    create_equinox_model,
    create_linen_model,
    create_nnx_model,
]
FACTORIES = [*JAX_FACTORIES, create_torch_model]


def compute_exact_log_mean():
    """Return ln of the mean of s^2 for the first example, from the chain rule in NumPy."""
    x, jacobian = X[0], np.eye(WIDTH)
    for weight in WEIGHTS.astype(float):
        x = np.tanh(x @ weight)
        jacobian = (1 - x * x)[:, None] * weight.T @ jacobian
    return np.log(np.mean(jacobian**2) * WIDTH)


def assert_well_conditioned(jacobian):
    values = np.linalg.svdvals(np.asarray(jacobian).reshape(WIDTH, WIDTH))
    assert 0.1 < np.median(values) < values[0] < 5


@pytest.mark.parametrize("create_variant", FACTORIES)
def test_measure_matches_the_chain_rule(create_variant):
    spectrum = create_variant().call_api("measure", X[:1])
    assert spectrum.log_mean == approx(compute_exact_log_mean(), abs=1e-3)


@pytest.mark.parametrize("create_variant", FACTORIES)
def test_the_description_predicts_the_mean(create_variant):
    network = create_variant().call_api("describe", X)
    assert iso.predict(network).log_mean == approx(compute_exact_log_mean(), abs=1.5)


@pytest.mark.parametrize("create_variant", FACTORIES)
def test_diagnose_reports_vanishing_gradients_by_layer_name(create_variant):
    variant = create_variant()
    report = variant.call_api("diagnose", X)
    assert report.verdict == "vanishing"
    assert report.layers[3].name == variant.fourth_layer_name


@pytest.mark.parametrize("create_variant", JAX_FACTORIES)
def test_init_returns_a_well_conditioned_copy(create_variant):
    model, apply, _ = create_variant()
    new_model, _ = isoj.init(model, X, apply=apply, seed=0)
    assert jax.tree.structure(new_model) == jax.tree.structure(model)
    assert eqx.tree_equal(jax.tree.leaves(model), jax.tree.leaves(create_variant().model))
    forward = partial(apply, new_model) if apply else lambda x: nnx.clone(new_model)(x)
    assert_well_conditioned(jax.jacrev(forward)(X[:1]))


def test_init_conditions_the_torch_model():
    model, x = create_torch_model().model, torch.tensor(X)
    isot.init_(model, x, seed=0)
    assert_well_conditioned(torch.autograd.functional.jacobian(model, x[0]))


def test_the_monitor_reads_the_updated_tree():
    tree, apply, _ = create_dict_model()
    monitor = isoj.monitor(tree, every=2, apply=apply)
    monitor(1)
    scalars = monitor(2, X, model=jax.tree.map(lambda weight: 1.5 * weight, tree))
    assert scalars["update/layers.0.w"] == approx(0.5)
    assert scalars["log_gain/layers.5"] == approx(2 * np.log(0.6), abs=0.3)


def test_init_keeps_linen_statistics_that_have_seen_no_data():
    model = linen.Sequential([linen.Dense(16), linen.BatchNorm(False), jax.nn.relu, linen.Dense(2)])
    tree = model.init(jax.random.key(0), X)
    new_tree, _ = isoj.init(
        tree, X, apply=lambda tree, x: model.apply(tree, x, mutable=True)[0], seed=0
    )
    assert new_tree["batch_stats"]["layers_1"]["var"] is tree["batch_stats"]["layers_1"]["var"]
    assert not np.array_equal(
        new_tree["params"]["layers_0"]["kernel"], tree["params"]["layers_0"]["kernel"]
    )


def test_a_tree_without_apply_is_rejected():
    with pytest.raises(iso.InvalidInput, match="apply="):
        isoj.diagnose(create_dict_model().model, X)


def test_sharded_arrays_give_the_unsharded_results_without_flax():
    script = Path(__file__).parents[1] / "support" / "jax_mesh_worker.py"
    process = subprocess.run([sys.executable, "-P", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
