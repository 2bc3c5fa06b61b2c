import numpy as np

from isometry.linalg.graded_qr import compute_triangle_log_singular_values

from support.exact_products import compute_exact_log_singular_values


def test_graded_triangle_is_accurate_where_a_standard_svd_fails():
    rng = np.random.default_rng(0)
    triangle = (np.eye(8) + np.tril(rng.standard_normal((8, 8)), -1)) * np.exp(9.0 * np.arange(8))
    expected = compute_exact_log_singular_values([triangle], digits=100)[::-1]
    assert np.abs(np.log(np.linalg.svdvals(triangle) + 1e-300) - expected).max() > 1e-3
    actual = compute_triangle_log_singular_values(triangle)
    np.testing.assert_allclose(actual, expected, atol=1e-11, rtol=0)
