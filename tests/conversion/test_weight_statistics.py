import numpy as np
import pytest
import torch
from pytest import approx

from isometry.conversion import weight_statistics
from isometry.conversion.weight_statistics import (
    compute_fingerprint,
    compute_matrix_statistics,
    estimate_largest_eigenvalue,
    is_mirrored,
)
from isometry.torch.backend import TorchBackend

BACKEND = TorchBackend(torch.device("cpu"))
MATRIX = np.random.default_rng(0).standard_normal((200, 120))


def summarize_matrix(matrix, dtype=torch.float32):
    return BACKEND.to_host(compute_matrix_statistics(torch.tensor(matrix, dtype=dtype), BACKEND))


def compute_gram_eigenvalues(matrix):
    squares = np.linalg.svdvals(matrix) ** 2
    return squares / squares.mean()


@pytest.fixture(params=[1024, 0], ids=["formed", "probed"])
def max_formed_rank(request, monkeypatch):
    monkeypatch.setattr(weight_statistics, "_MAX_FORMED_GRAM_RANK", request.param)


@pytest.mark.usefixtures("max_formed_rank")
def test_spread_matches_the_svd():
    expected = compute_gram_eigenvalues(MATRIX).var()
    assert summarize_matrix(MATRIX).spread == approx(expected, rel=0.015)


@pytest.mark.usefixtures("max_formed_rank")
@pytest.mark.parametrize("spike", [0.0, 0.07, 0.3])
def test_largest_eigenvalue_is_bounded_tightly_from_below(spike):
    matrix = MATRIX + spike * np.outer(np.resize([1, -1], 200), np.ones(120))
    ratio = (
        estimate_largest_eigenvalue(summarize_matrix(matrix))
        / compute_gram_eigenvalues(matrix).max()
    )
    assert 0.99 < ratio < 1 + 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_moments_do_not_leave_the_range_of_floats(scale, dtype):
    entries = summarize_matrix(scale * MATRIX, dtype).entries
    mean_square = np.mean(MATRIX**2)
    assert entries.rms / scale == approx(mean_square**0.5, rel=1e-3)
    assert entries.kurtosis == approx(np.mean(MATRIX**4) / mean_square**2, rel=1e-3)


@pytest.mark.parametrize("shape", [(200, 120), (200, 3), (1, 120), (1, 1)])
def test_transpose_has_the_same_fingerprint(shape):
    matrix, other = (values[: shape[0], : shape[1]] for values in (MATRIX, MATRIX[::-1]))
    fingerprint = compute_fingerprint(summarize_matrix(matrix))
    assert compute_fingerprint(summarize_matrix(matrix.T)) == fingerprint
    assert compute_fingerprint(summarize_matrix(other.copy())) != fingerprint


@pytest.mark.parametrize("axis", [0, 1])
def test_negated_half_is_detected(axis):
    assert is_mirrored(summarize_matrix(np.concatenate([MATRIX, -MATRIX], axis)))
    assert not is_mirrored(summarize_matrix(np.concatenate([MATRIX, MATRIX], axis)))
