"""The Krylov space of diagonal matrices, in float32."""

import numpy as np
import pytest
from pytest import approx

from isometry.linalg.lanczos import KrylovSpace, compute_quadrature

SIZE = 128
DIAGONALS = {
    "identity": np.ones(SIZE),
    "rank_one": np.r_[np.zeros(SIZE - 1), SIZE],
    "two_atoms": np.arange(SIZE) % 2 + 0.5,
    "uniform": np.linspace(0, 2, SIZE),
}


def create_space(name):
    diagonal = DIAGONALS[name].astype("float32")
    start_rows = np.random.default_rng(0).standard_normal((4, SIZE), "float32")
    space = KrylovSpace(lambda rows: rows * diagonal, start_rows, 16, lambda program: program)
    space.extend_to(16)
    return space


@pytest.mark.parametrize("name", DIAGONALS)
def test_basis_is_orthonormal(name):
    basis = create_space(name).basis
    np.testing.assert_allclose(basis @ basis.T, np.eye(len(basis)), atol=2e-6)


@pytest.mark.parametrize("name", DIAGONALS)
def test_traces_are_those_on_the_basis(name):
    space = create_space(name)
    weights = np.sum(space.basis.astype(float) ** 2, axis=0)
    expected = [weights @ DIAGONALS[name], weights @ DIAGONALS[name] ** 2]
    assert compute_quadrature(space.steps).traces == approx(expected, rel=1e-5)


def test_quadrature_is_exact_for_a_polynomial():
    space = create_space("uniform")
    quadrature = compute_quadrature(space.steps)
    expected = np.mean(space.basis[:4] ** 2, axis=0) @ DIAGONALS["uniform"] ** 20
    assert quadrature.masses @ quadrature.nodes**20 == approx(expected, rel=1e-4)
