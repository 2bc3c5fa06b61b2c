"""`init_` resets the running statistics of the layers whose inputs it changes."""

import numpy as np
import pytest
import torch
from torch import nn

import isometry.torch as isot


def get_running_mean(norm):
    return np.array((norm.running_mean if isinstance(norm, nn.Module) else norm.mean[...]).tolist())


@pytest.fixture
def model_with_statistics(framework):
    """A model that has seen data, with a BatchNorm on its input and one after a dense layer."""
    layers = (
        framework.create_batch_norm(4),
        framework.create_linear(4, 4),
        framework.create_batch_norm(4),
        framework.create_linear(4, 4),
    )
    model = framework.create_model(
        lambda layers, x: layers[3](layers[2](layers[1](layers[0](x)))), *layers
    )
    for norm in layers[::2]:
        norm(3 + framework.sample_normal(8, 4))
    return model


def test_downstream_statistics_are_reset(framework, model_with_statistics):
    framework.api.init_(model_with_statistics, framework.sample_normal(8, 4), seed=0, force=True)
    assert not get_running_mean(model_with_statistics.layers[2]).any()


@pytest.mark.parametrize(
    ("index", "options"),
    [(0, {}), (2, {"exclude": "layers.2"}), (2, {"only": "layers.[23]"}), (2, {"dry_run": True})],
)
def test_other_statistics_are_kept(framework, model_with_statistics, index, options):
    expected = get_running_mean(model_with_statistics.layers[index])
    framework.api.init_(
        model_with_statistics, framework.sample_normal(8, 4), seed=0, force=True, **options
    )
    np.testing.assert_equal(get_running_mean(model_with_statistics.layers[index]), expected)


def build_convolutional_model(**norm_options):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(4, **norm_options)
    return nn.Sequential(nn.Conv2d(2, 4, 1), norm, nn.ReLU(), nn.Conv2d(4, 2, 1))


@pytest.mark.parametrize("affine", [False, True])
def test_state_after_reset_equals_that_of_fresh_model(affine):
    model, fresh_model = (build_convolutional_model(affine=affine) for _ in range(2))
    model(x := 5 + torch.randn(4, 2, 3, 3))
    for candidate in (model, fresh_model):
        isot.init_(candidate.eval(), x, seed=0, only=iter("013"), force=True)
    torch.testing.assert_close(model.state_dict(), fresh_model.state_dict(), rtol=0, atol=0)


def test_frozen_layer_is_reported_as_stale():
    model = build_convolutional_model()
    model(x := torch.randn(4, 2, 3, 3))
    model[1].requires_grad_(False)
    report = isot.init_(model, x, seed=0, force=True)
    assert model[1].num_batches_tracked == 1
    assert "running statistics are kept" in report.plan.choices[-1]


class VarianceNorm(nn.Module):
    """A norm with a running variance and no running mean, as EvoNorm-B0 has."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 1, 1))
        self.register_buffer("running_var", torch.full((4, 1, 1), 9.0))

    def forward(self, x):
        return self.weight * x * self.running_var.rsqrt()


def test_running_variance_without_mean_is_reset():
    model = build_convolutional_model()
    model[1] = VarianceNorm()
    isot.init_(model, torch.randn(4, 2, 3, 3), seed=0, force=True)
    assert (model[1].running_var == 1).all()


def test_untraced_layer_is_kept_with_a_note():
    model = build_convolutional_model()
    model[0].auxiliary = norm = nn.BatchNorm2d(4)
    norm(model[0](x := torch.randn(4, 2, 3, 3)))
    report = isot.init_(model, x, seed=0, force=True)
    assert norm.num_batches_tracked == 1
    assert "'0.auxiliary' are kept and may be stale" in report.plan.choices[-1]


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize(
    ("options", "expected_batch_count"),
    [
        ({"exclude": "1"}, 2),
        ({"exclude": "4"}, 2),
        ({"only": "[013]"}, 2),
        ({"only": "[034]"}, 2),
        ({"only": "[0134]"}, 0),
    ],
)
def test_shared_layer_is_reset_only_if_every_path_is_selected(
    affine, options, expected_batch_count
):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(4, affine=affine)
    model = nn.Sequential(nn.Linear(4, 4), norm, nn.Tanh(), nn.Linear(4, 4), norm)
    model(x := torch.randn(8, 4))
    isot.init_(model, x, seed=0, force=True, **options)
    assert norm.num_batches_tracked == expected_batch_count


def test_linen_statistics_are_reset_only_downstream():
    linen = pytest.importorskip("flax.linen")
    import jax

    import isometry.jax as isoj

    norms = [linen.BatchNorm(use_running_average=False) for _ in range(2)]
    model = linen.Sequential([norms[0], linen.Dense(4), norms[1], linen.Dense(4)])
    x = np.random.default_rng(0).standard_normal((8, 4), "float32")
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    tree = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.5, "float32"), shapes)

    def apply_model(tree, x):
        return model.apply(tree, x, mutable="batch_stats")[0]

    statistics = isoj.init(tree, x, apply=apply_model, seed=0, force=True)[0]["batch_stats"]
    assert [statistics[name]["var"][0] for name in ("layers_0", "layers_2")] == [0.5, 1.0]
