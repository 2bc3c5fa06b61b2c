"""The CDF from a few Lanczos steps, against the known spectrum of a diagonal matrix."""

import numpy as np
import pytest

from isometry.linalg.lanczos import KrylovSpace, compute_quadrature
from isometry.measurement.quantiles import estimate_cdf

SIZE = 2048
STEP_COUNT = 12
SPECTRA = {
    "uniform": np.linspace(0, 1, SIZE),
    "half_zero": np.r_[np.zeros(SIZE // 2), np.linspace(0.3, 1, SIZE // 2)],
    "logarithmic": np.logspace(-4, 0, SIZE),
}


def estimate_diagonal_cdf(values):
    start_rows = np.random.default_rng(0).standard_normal((8, SIZE))
    space = KrylovSpace(lambda rows: rows * values**2, start_rows, STEP_COUNT, lambda step: step)
    space.extend_to(STEP_COUNT)
    return estimate_cdf(compute_quadrature(space.steps), STEP_COUNT)


@pytest.mark.parametrize("name", SPECTRA)
def test_cdf_is_accurate_above_the_first_cell(name):
    quantiles = estimate_diagonal_cdf(SPECTRA[name]).compute_quantiles(SIZE)
    errors = (np.searchsorted(SPECTRA[name], quantiles) - np.arange(SIZE)) / SIZE
    assert np.abs(errors[quantiles > 1.5 / STEP_COUNT]).max() < 0.025


@pytest.mark.parametrize(("name", "is_coarse"), [("uniform", False), ("logarithmic", True)])
def test_cell_mass_reveals_an_unresolved_spectrum(name, is_coarse):
    assert (estimate_diagonal_cdf(SPECTRA[name]).max_cell_mass > 0.2) == is_coarse
