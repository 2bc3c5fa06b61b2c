"""The extrapolation of a CDF below its floor, against exact power laws."""

import math

import numpy as np
import pytest
from pytest import approx

from isometry.measurement.censoring import censor_laws
from isometry.spectrum.sample import create_sample_spectrum

FLOOR = 0.1


def create_censored_spectrum(zero_mass, exponent):
    levels = ((np.arange(2000) + 0.5) / 2000 - zero_mass) / (1 - zero_mass)
    values = levels.clip(1e-9) ** (1 / exponent)
    log_values = np.where(values > FLOOR, np.log(values), -np.inf)
    return censor_laws(create_sample_spectrum([log_values], 2000, 0.0), math.log(FLOOR))


@pytest.mark.parametrize(("zero_mass", "exponent"), [(0, 1), (0, 0.2), (0, 2), (0.5, 0.5)])
def test_power_law_is_recovered_below_floor(zero_mass, exponent):
    values = np.array([-1, 0, 0.001, 0.05, 0.1, 0.5])
    expected = (values >= 0) * (zero_mass + (1 - zero_mass) * values.clip(0) ** exponent)
    law = create_censored_spectrum(zero_mass, exponent).singular_values
    assert law.cdf(values) == approx(expected, abs=0.02)


def test_laws_of_one_spectrum_have_the_same_tail():
    spectrum = create_censored_spectrum(0.2, 0.5)
    expected = approx(spectrum.singular_values.cdf(0.01))
    assert spectrum.eigenvalues.cdf(0.01**2) == expected
    assert spectrum.log_singular_values.cdf(math.log(0.01)) == expected
