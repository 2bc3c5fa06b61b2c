import numpy as np

from isometry.conversion.independence import is_surely_typical


def test_early_acceptance_implies_acceptance_by_all_resamples():
    rng = np.random.default_rng(0)
    early_count = rejected_count = 0
    for _ in range(300):
        resamples = 0.1 * rng.standard_t(2, 10)
        log_mean = rng.normal(0, 1.5)
        is_accepted = abs(log_mean - resamples.mean()) <= 0.05 + 6 * resamples.std(ddof=1)
        is_early = any(is_surely_typical(log_mean, resamples[:count]) for count in (1, 3, 9))
        assert is_accepted or not is_early
        early_count += is_early
        rejected_count += not is_accepted
    assert min(early_count, rejected_count) > 50
