"""Discrete laws and the empirical laws of samples."""

import numpy as np
import pytest
from pytest import approx

import isometry as iso
from isometry.laws import discrete, empirical, marchenko_pastur


@pytest.fixture(scope="module")
def sample_with_repeats():
    return empirical(np.r_[np.linspace(1, 2, 60), np.zeros(30), np.full(10, 5.0)])


@pytest.fixture(scope="module")
def wishart_eigenvalues():
    data = np.random.default_rng(0).standard_normal((400, 1600))
    return np.linalg.eigvalsh(data @ data.T / 1600)


def test_repeated_values_are_atoms(sample_with_repeats):
    assert sample_with_repeats.atoms == {0.0: 0.3, 5.0: 0.1}


def test_histogram_integrates_to_the_mass_outside_the_atoms(sample_with_repeats):
    midpoints = np.linspace(1.0005, 1.9995, 1000)
    assert sample_with_repeats.pdf(midpoints).mean() == approx(0.6, abs=1e-3)


def test_affine_transform_of_a_sample_is_a_sample():
    assert (1 - empirical([1, 3, 3]) / 2).values.tolist() == [-0.5, -0.5, 0.5]


def test_sample_is_consistent_with_its_law(wishart_eigenvalues):
    assert iso.compare(marchenko_pastur(0.25), wishart_eigenvalues).consistent


def test_sample_is_inconsistent_with_a_rescaled_law(wishart_eigenvalues):
    assert not iso.compare(wishart_eigenvalues, 1.25 * marchenko_pastur(0.25)).consistent


@pytest.mark.parametrize(("masses", "message"), [([1, -1], "negative"), ([0, 0], "all 0")])
def test_invalid_masses_raise(masses, message):
    with pytest.raises(iso.InvalidLaw, match=message):
        discrete([1, 2], masses)
