import numpy as np
import pytest
from scipy import stats

from isometry.linalg.haar import HaarRotation, choose_device_block_size, sample_haar_matrix


def sample_rotations(rows, columns, count, special=True):
    rng = np.random.default_rng(0)
    return HaarRotation(lambda *shape: rng.standard_normal((count, *shape)), rows, columns, special)


def remove_sign_correction(rotations, matrices):
    """Return `matrices` without the QR sign correction of `rotations`, so they are not Haar."""
    return matrices * rotations._signs[..., None, :]


def compute_max_z_score(matrices):
    """Return the largest z-score of entry moments 1, 2, 4 and trace moments 1, 2 of `matrices`."""
    count, n, columns = matrices.shape
    squares = matrices * matrices
    statistics = [matrices, squares - 1 / n, squares * squares - 3 / (n * (n + 2))]
    if n == columns > 2:
        traces = np.trace(matrices, axis1=1, axis2=2)
        statistics += [traces, traces**2 - 1]
    ratios = [np.abs(values.mean(axis=0) / values.std(axis=0)).max() for values in statistics]
    return max(ratios) * np.sqrt(count)


def compute_eigenangles(matrices):
    return np.abs(np.angle(np.linalg.eigvals(matrices)))


@pytest.mark.parametrize(
    ("rows", "columns"), [(2, 2), (3, 3), (5, 2), (32, 32), (33, 33), (66, 40)]
)
@pytest.mark.parametrize("special", [True, False])
def test_moments_match_the_haar_measure(rows, columns, special):
    rotations = sample_rotations(rows, columns, 2500, special)
    matrices = rotations.to_matrix()
    assert compute_max_z_score(matrices) < 6
    assert compute_max_z_score(remove_sign_correction(rotations, matrices)) > 12


@pytest.mark.parametrize("shape", [(600, 600), (300, 2000)])
def test_large_blocks_are_orthogonal_in_single_precision(shape):
    rng = np.random.default_rng(0)
    block_size = choose_device_block_size(np.empty(0), min(shape))
    matrix = sample_haar_matrix(
        lambda *shape: rng.standard_normal(shape, "float32"), *shape, False, block_size
    )
    assert block_size > 200
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(shape[0]), atol=5e-6)


def test_rotation_angle_in_three_dimensions_has_the_haar_distribution():
    angles = compute_eigenangles(sample_rotations(3, 3, 4000).to_matrix()).max(axis=1)
    assert stats.kstest(angles, lambda angle: (angle - np.sin(angle)) / np.pi).pvalue > 0.01


def test_eigenangles_in_even_dimensions_have_the_haar_distribution():
    def compute_cdf(angles):
        """Return the SO(34) CDF at `angles`. The density is uniform plus one Dirichlet kernel."""
        frequencies = 2 * np.arange(1, 17)[:, None]
        return (angles + (np.sin(frequencies * angles) / frequencies).sum(axis=0) / 17) / np.pi

    def compute_ks_distance(matrices):
        angles = compute_eigenangles(matrices).ravel()
        return stats.kstest(angles, compute_cdf, method="asymp").statistic

    rotations = sample_rotations(34, 34, 400)
    matrices = rotations.to_matrix()
    assert compute_ks_distance(matrices) <= 0.01
    assert compute_ks_distance(remove_sign_correction(rotations, matrices)) > 0.01


def test_special_rotations_have_determinant_one():
    np.testing.assert_allclose(np.linalg.det(sample_rotations(34, 34, 50).to_matrix()), 1)


def test_general_rotations_have_either_determinant_equally_often():
    assert abs(np.linalg.det(sample_rotations(4, 4, 1000, special=False).to_matrix()).mean()) < 0.1
