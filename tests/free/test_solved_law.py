"""The bands and atoms of free convolutions, including the singular cases."""

from functools import cache

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import isometry as iso
from isometry.laws import discrete, empirical, marchenko_pastur, semicircle

FIRST_DIAGONAL = np.repeat([1.0, 2.0, 9.0], [700, 200, 100])
SECOND_DIAGONAL = np.repeat([1.0, 1.3], [600, 400])

parametrize_operation = pytest.mark.parametrize("operation", [iso.free_product, iso.free_sum])


@cache
def sample_rotated_matrix():
    rotation = stats.ortho_group.rvs(len(SECOND_DIAGONAL), random_state=0)
    return rotation * SECOND_DIAGONAL @ rotation.T


@cache
def sample_eigenvalues(operation):
    """Return the eigenvalues of a finite matrix model of `operation` on the two diagonals."""
    if operation is iso.free_sum:
        return np.linalg.eigvalsh(np.diag(FIRST_DIAGONAL) + sample_rotated_matrix())
    scales = np.sqrt(np.outer(FIRST_DIAGONAL, FIRST_DIAGONAL))
    return np.linalg.eigvalsh(sample_rotated_matrix() * scales)


@cache
def convolve_diagonals(operation):
    return operation(FIRST_DIAGONAL, SECOND_DIAGONAL)


@parametrize_operation
def test_disconnected_support_has_separate_bands(operation):
    assert len(convolve_diagonals(operation).bands) == 3


@parametrize_operation
def test_intersecting_eigenspaces_give_atoms(operation):
    assert list(convolve_diagonals(operation).atoms.values()) == approx([0.3, 0.1])


@parametrize_operation
def test_cdf_matches_rotated_matrices(operation):
    eigenvalues = sample_eigenvalues(operation)
    x = eigenvalues + 1e-9
    errors = convolve_diagonals(operation).cdf(x) - empirical(eigenvalues).cdf(x)
    assert np.abs(errors).max() < 0.005


@parametrize_operation
def test_support_covers_the_eigenvalues_of_rotated_matrices(operation):
    law = convolve_diagonals(operation)
    for eigenvalue in sample_eigenvalues(operation):
        is_near_band = any(low - 0.02 < eigenvalue < high + 0.02 for low, high in law.bands)
        assert is_near_band or any(abs(eigenvalue - location) < 1e-9 for location in law.atoms)


def test_heavy_atom_preserves_many_light_atoms():
    points = np.arange(1.0, 501.0)
    law = iso.free_sum(discrete(points), discrete([0.0, 1e4], [1 - 1e-4, 1e-4]))
    assert list(law.atoms) == approx(points)
    assert list(law.atoms.values()) == approx([1 / 500 - 1e-4] * 500)
    assert law.ppf(0.501) == approx(251)


def test_cusp_does_not_split_a_band():
    [band] = iso.free_sum(discrete([0, 2]), semicircle(1)).bands
    assert band == approx((1 - 1.5 * 3**0.5, 1 + 1.5 * 3**0.5))


def test_edges_of_infinite_density_are_located():
    block = iso.predict(iso.mlp(1, "linear", residual=1.001))
    assert block.singular_values.support() == approx((0.001, 2.001))


def test_hard_edge_of_a_factor_stays_at_zero():
    assert iso.free_product(stats.uniform(1, 2), stats.arcsine()).support()[0] == 0


def test_gap_inside_the_support_of_a_factor_is_preserved():
    histogram = stats.rv_histogram(([1, 0, 2], [1.0, 2, 3, 4]), density=False)
    assert len(iso.free_product(histogram, marchenko_pastur(0.001)).bands) == 2
