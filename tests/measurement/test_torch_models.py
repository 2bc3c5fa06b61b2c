"""`measure` on PyTorch models with unusual inputs, outputs or spectra."""

import math

import pytest
import torch
from matplotlib.figure import Figure
from pytest import approx
from torch import nn

import isometry as iso
import isometry.torch as isot

from support.torch_reference import (
    FunctionalModel,
    build_mlp,
    compute_float64_singular_values,
    measure_singular_values,
)


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (
            FunctionalModel(lambda layers, x: layers[0](x - x.mean(0)).tanh(), nn.Linear(5, 5)),
            (4, 5),
        ),
        (FunctionalModel(lambda layers, x: layers[0](x)[0], nn.RNN(4, 4)), (6, 1, 4)),
    ],
    ids=["batch_mean", "time_axis_first"],
)
def test_interacting_examples_are_measured_as_one_input(model, shape):
    x = torch.randn(shape)
    spectrum = isot.measure(model, x)
    expected = compute_float64_singular_values(model, x)
    assert spectrum.singular_values.values == approx(expected, abs=1e-5)
    assert "whole batch" in spectrum.notes[-1]


def test_scalar_output_has_one_singular_value():
    model = build_mlp(3)
    assert len(measure_singular_values(lambda x: model(x).sum(), torch.randn(1, 16))) == 1


def test_jacobian_of_uint8_image_includes_its_scaling():
    model, image = build_mlp(3), torch.randint(256, (1, 16), dtype=torch.uint8)
    actual = measure_singular_values(lambda x: model(x.float() / 255), image)
    assert actual == approx(measure_singular_values(model, image / 255) / 255, rel=1e-3)


def test_jacobian_starts_at_embedding_that_reads_input():
    def add_embeddings(layers, token_ids):
        return layers[0](torch.arange(3)) + 3 * layers[1](token_ids)

    model = FunctionalModel(add_embeddings, nn.Embedding(3, 4), nn.Embedding(9, 4, max_norm=0.1))
    assert measure_singular_values(model, torch.tensor([[1, 5, 2]])) == approx(3)


def test_smallest_values_are_refined_in_float64():
    model = nn.Linear(512, 512)
    nn.init.orthogonal_(model.weight).data[0] *= 1e-4
    spectrum = isot.measure(model, torch.ones(1, 512))
    expected = torch.linalg.svdvals(model.weight.detach().double()).flip(0).numpy()
    assert spectrum.error == 1e-3  # a whole float64 pass would report far less
    assert spectrum.singular_values.values == approx(expected, rel=1e-6)


def measure_diagonal_matrix(diagonal):
    return isot.measure(lambda x: x * diagonal, torch.ones(1, len(diagonal)), method="lanczos")


def test_lanczos_resolves_bulk_beside_outlier():
    diagonal = torch.ones(2048)
    diagonal[0] = 30
    law = measure_diagonal_matrix(diagonal).singular_values
    assert law.ppf([0.001, 0.5, 0.999, 1]) == approx([1, 1, 1, 30], rel=1e-3)


def test_lanczos_locates_atom_inside_bulk():
    diagonal = torch.cat([torch.linspace(0.5, 1, 470), torch.full((42,), 0.65)])
    law = measure_diagonal_matrix(diagonal).singular_values
    assert law.cdf(0.66) - law.cdf(0.64) == approx(0.119, abs=0.025)


class TestPartlyResolvedSpectrum:
    @pytest.fixture(scope="class")
    @staticmethod
    def spectrum():
        return measure_diagonal_matrix(torch.logspace(-6, 0, 8192))

    def test_quantile_above_floor_is_estimated(self, spectrum):
        assert spectrum.singular_values.ppf(0.95) == approx(10**-0.3, rel=0.1)

    def test_quantile_below_floor_raises(self, spectrum):
        with pytest.raises(iso.NotResolved, match="below the floor"):
            spectrum.singular_values.median()

    def test_cdf_below_floor_is_extrapolated(self, spectrum):
        assert spectrum.singular_values.cdf(0.01) == approx(4 / 6, abs=0.05)

    def test_distance_to_itself_is_zero(self, spectrum):
        assert iso.compare(spectrum, spectrum).ks == 0

    def test_repr_reports_unresolved_part(self, spectrum):
        assert "not resolved" in repr(spectrum.singular_values)

    def test_plot_has_data(self, spectrum):
        assert iso.plot.spectrum(spectrum, ax=Figure().add_subplot()).has_data()


@pytest.mark.parametrize("seed", range(4))
def test_lanczos_error_bounds_include_rounding(seed):
    torch.manual_seed(seed)
    model = build_mlp(6, width=96)
    for layer in model[::2]:
        layer.weight.data *= 40
    x = torch.randn(1, 96)
    squares = compute_float64_singular_values(model, x) ** 2
    spectrum = isot.measure(model, x, method="lanczos")
    assert abs(spectrum.spread - squares.var() / squares.mean() ** 2) < spectrum.spread_error
    assert abs(spectrum.log_mean - math.log(squares.mean())) < spectrum.log_mean_error


def create_long_sequence_case():
    return nn.TransformerEncoderLayer(32, 8, 64, batch_first=True), torch.randn(1, 160, 32)


def test_auto_selects_lanczos_when_exact_is_slow():
    assert isot.measure(*create_long_sequence_case()).method == "lanczos"


def test_insufficient_memory_budget_raises():
    with pytest.raises(iso.InvalidInput, match="more than memory"):
        isot.measure(*create_long_sequence_case(), memory=2**20)


def test_lanczos_basis_counts_toward_the_memory_budget():
    with pytest.raises(iso.InvalidInput, match=r"method='lanczos'.*more than memory"):
        isot.measure(torch.tanh, torch.ones(1, 2**14), method="lanczos", memory=2**21)


@pytest.mark.parametrize("method", ["exact", "lanczos"])
def test_saturation_behind_large_weights_is_measured_in_float64(method):
    weight = 1e6 * torch.randn(64, 8)
    x = 0.1 * torch.randn(1, 64)
    derivatives = torch.cosh(x.double() + 7.5).T ** -2
    expected = math.log((derivatives * weight).square().sum() / 8)
    spectrum = isot.measure(lambda x: torch.tanh(x + 7.5) @ weight, x, method=method)
    exact_error = 1e-6 if method == "exact" else spectrum.log_mean_error
    assert spectrum.log_mean == approx(expected, abs=exact_error)
