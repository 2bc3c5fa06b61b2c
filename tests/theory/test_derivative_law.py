"""The law of one layer's derivatives, which is the spectrum of a single orthogonal layer."""

import math

import numpy as np
import pytest
from scipy import stats

import isometry as iso


@pytest.mark.parametrize("variance", [1e-4, 1.0, 100.0, 1e8])
def test_log_derivative_of_erf_is_a_shifted_chi_square(variance):
    law = iso.predict(iso.mlp(1, "erf", input_variance=variance)).log_singular_values
    expected = stats.chi2(1, scale=variance)  # the law of ln(2 / sqrt(pi)) - ln s
    offsets = expected.ppf(np.r_[np.linspace(0.05, 0.95, 19), 1 - 1e-6])
    log_values = math.log(2 / math.sqrt(math.pi)) - offsets
    np.testing.assert_allclose(law.pdf(log_values), expected.pdf(offsets), rtol=1e-9)
    np.testing.assert_allclose(law.cdf(log_values), expected.sf(offsets), atol=1e-9, rtol=0)
