import pytest
import torch
from pytest import approx

import isometry as iso
import isometry.torch as isot


def measure_diagonal(*values):
    return isot.measure(lambda x: x * torch.tensor(values), torch.ones(1, len(values)))


def get_curves(ax):
    return {line.get_label(): list(line.get_ydata()) for line in ax.lines}


def test_depth_draws_the_statistics_of_each_block(ax):
    spectra = {r"$\bad$": measure_diagonal(1.0, 2.0, 5.0), "_b": measure_diagonal(3.0, 4.0, 9.0)}
    curves = get_curves(iso.plot.depth(spectra, ax))
    assert curves["largest"] == approx([5, 9])
    assert curves["median"] == approx([2, 4])


def test_depth_marks_the_floor_of_unresolved_quantiles(ax):
    spectrum = measure_diagonal(0.0, 1.0, 2.0)
    assert get_curves(iso.plot.depth({"a": spectrum}, ax))["floor"] == [spectrum.floor]


@pytest.mark.parametrize("spectra", [{}, {"a": 1.0}, [1.0]])
def test_depth_rejects_other_inputs(spectra):
    with pytest.raises(iso.InvalidInput, match="per_block=True"):
        iso.plot.depth(spectra)
