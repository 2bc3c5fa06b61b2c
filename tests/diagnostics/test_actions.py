import numpy as np
import pytest
from pytest import approx

import isometry as iso
from isometry.diagnostics.actions import (
    Advice,
    ReinitializeParameters,
    ScaleParameters,
    SetParameters,
)

REINITIALIZE = ReinitializeParameters(names=("weight",), stds=(0.1,), bias_names=("bias",))


@pytest.fixture
def parameters(framework):
    return {
        "weight": framework.to_array(np.full((40, 50), 4.0, "float32")),
        "bias": framework.to_array(np.full(40, 3.0, "float32")),
    }


@pytest.mark.parametrize(
    "action",
    [ScaleParameters(names=("weight",), factor=0.5), SetParameters(names=("weight",), value=2.0)],
    ids=["scale", "set"],
)
def test_apply_returns_only_the_changed_arrays(framework, parameters, action):
    updates = action.apply(parameters)
    assert list(updates) == ["weight"]
    assert type(updates["weight"]) is type(parameters["weight"])
    np.testing.assert_array_equal(framework.to_numpy(updates["weight"]), 2.0)
    np.testing.assert_array_equal(framework.to_numpy(parameters["weight"]), 4.0)


def test_reinitialization_has_the_stated_distribution(framework, parameters):
    updates = REINITIALIZE.apply(parameters)
    weight = framework.to_numpy(updates["weight"])
    assert weight.mean() == approx(0, abs=0.01)
    assert weight.std() == approx(0.1, rel=0.05)
    np.testing.assert_array_equal(framework.to_numpy(updates["bias"]), 0.0)


def test_seed_determines_the_reinitialized_values():
    parameters = {"weight": np.ones(4), "bias": np.ones(1)}
    first, repeated, other = (REINITIALIZE.apply(parameters, seed)["weight"] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_separate_actions_give_two_layers_different_weights():
    parameters = {"first": np.ones(4), "second": np.ones(4)}
    first, second = (
        ReinitializeParameters(names=(name,), stds=(1.0,)).apply(parameters)[name]
        for name in parameters
    )
    assert not np.array_equal(first, second)


def test_factor_may_be_outside_the_range_of_the_dtype():
    action = ScaleParameters(names=("weight",), factor=1e-8)
    weight = action.apply({"weight": np.full(1, 6e4, "float16")})["weight"]
    assert weight.dtype == np.float16
    assert float(weight[0]) == approx(6e-4, rel=1e-3)


def test_missing_parameter_is_rejected():
    with pytest.raises(iso.InvalidInput, match="must have the key 'weight', got 'kernel'"):
        REINITIALIZE.apply({"kernel": np.ones(2)})


def test_advice_cannot_be_applied():
    with pytest.raises(iso.InvalidInput, match="changes_parameters=True"):
        Advice("Remove the detach().").apply({})


def test_action_clears_a_fault_in_a_jax_pytree():
    jax = pytest.importorskip("jax")
    rng = np.random.default_rng(0)
    tree = [{"kernel": gain * iso.haar(16, seed=rng).astype("float32")} for gain in (1, 1e-4, 1, 1)]
    x = rng.standard_normal((8, 16), "float32")

    def apply_model(tree, x):
        for layer in tree:
            x = jax.numpy.tanh(x @ layer["kernel"])
        return x

    [finding, *_] = iso.jax.diagnose(tree, x, apply=apply_model).findings
    assert finding.kind == "vanishing"
    pairs, structure = jax.tree.flatten_with_path(tree)
    leaves = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in pairs}
    fixed_tree = structure.unflatten((leaves | finding.action.apply(leaves)).values())
    assert iso.jax.diagnose(fixed_tree, x, apply=apply_model).verdict == "healthy"
