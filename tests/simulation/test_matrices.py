import numpy as np
import pytest

import isometry as iso

VALUES = np.random.default_rng(0).standard_normal((70, 9)).astype("float32")


@pytest.fixture(scope="module", params=["numpy", "torch", "jax.numpy"])
def matrix(request):
    return pytest.importorskip(request.param).asarray(VALUES.copy())


@pytest.fixture(scope="module")
def rotation(matrix):
    return iso.haar(70, seed=3, like=matrix)


@pytest.fixture(scope="module")
def rotated_matrix(matrix):
    return iso.haar_rotate(matrix, seed=3)


@pytest.mark.parametrize("shape", [(1, 1), (7, 7), (260, 260), (100, 33), (33, 100)])
def test_haar_matrix_is_orthonormal(shape):
    actual = iso.haar(*shape, seed=1)
    assert actual.shape == shape
    np.testing.assert_allclose(np.linalg.svdvals(actual), 1, rtol=1e-13)


def test_haar_matrix_has_the_type_of_like(matrix, rotation):
    assert type(rotation) is type(matrix)
    assert rotation.dtype == matrix.dtype


def test_seed_gives_the_same_haar_matrix_in_every_library(rotation):
    np.testing.assert_allclose(np.asarray(rotation), iso.haar(70, seed=3), atol=1e-5)


def test_haar_rotate_multiplies_by_the_transpose(rotation, rotated_matrix):
    expected = np.asarray(rotation).T @ VALUES
    np.testing.assert_allclose(np.asarray(rotated_matrix), expected, atol=1e-4)


@pytest.mark.usefixtures("rotated_matrix")
def test_haar_rotate_does_not_modify_its_input(matrix):
    np.testing.assert_array_equal(np.asarray(matrix), VALUES)


@pytest.mark.parametrize(
    ("matrices", "message"),
    [
        ([], "at least one"),
        ([np.ones((2, 3))] * 2, "factor 2 has 3 columns"),
        ([np.eye(2) * np.nan], "NaN"),
        ([np.ones(3)], "real matrix"),
    ],
)
def test_invalid_factor_is_rejected(matrices, message):
    with pytest.raises(iso.InvalidInput, match=message):
        iso.product_spectrum(matrices)
