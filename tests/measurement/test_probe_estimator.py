"""The samplers and integrands of the probe estimator, on diagonal matrices."""

import math
from functools import partial

import pytest
import torch
from pytest import approx

from isometry.measurement.probe_estimator import (
    compute_rms_gain,
    compute_squared_tangent,
    create_gaussian_sampler,
    create_rademacher_sampler,
    estimate_with_probes,
    normalize_rows,
)
from isometry.torch.backend import TorchBackend, TorchGenerator

SINGULAR_VALUES = torch.linspace(0.5, 2.0, 256, dtype=torch.float64)
SQUARES = SINGULAR_VALUES.numpy() ** 2
BACKEND = TorchBackend(torch.device("cpu"))


def create_diagonal_factor(diagonal):
    return lambda rows: rows * diagonal


def create_cpu_generator():
    return TorchGenerator(torch.device("cpu"), seed=0)


def estimate_moments(factors):
    signs = create_cpu_generator().sample_signs((2, len(SINGULAR_VALUES)), torch.float64)
    rows, _ = normalize_rows(BACKEND, signs)
    log_gains = []
    for multiply in [*factors, *reversed(factors)]:
        rows, log_gain = normalize_rows(BACKEND, multiply(rows))
        log_gains.append(float(log_gain))
    return log_gains[: len(factors)], float(compute_squared_tangent(BACKEND, signs, rows))


@pytest.mark.parametrize("create_sampler", [create_gaussian_sampler, create_rademacher_sampler])
def test_rms_gain_estimates_the_rms_singular_value(create_sampler):
    sampler = create_sampler(create_cpu_generator(), 64, torch.float64)
    integrand = partial(compute_rms_gain, create_diagonal_factor(SINGULAR_VALUES))
    rms_gain = estimate_with_probes(integrand, sampler, len(SINGULAR_VALUES))
    assert float(rms_gain) == approx(math.sqrt(SQUARES.mean()), rel=0.02)


def test_rms_gain_does_not_overflow():
    assert float(compute_rms_gain(create_diagonal_factor(1e30), torch.ones(1, 4))) == approx(1e30)


def test_moments_of_a_diagonal_matrix_are_exact():
    log_gains, squared_tangent = estimate_moments([create_diagonal_factor(SINGULAR_VALUES)])
    assert log_gains == approx([math.log(SQUARES.mean())])
    assert squared_tangent == approx(SQUARES.var() / SQUARES.mean() ** 2)


def test_long_product_does_not_underflow():
    log_gains, _ = estimate_moments([create_diagonal_factor(1e-10)] * 100)
    assert sum(log_gains) == approx(100 * math.log(1e-20))


def test_zero_factor_ends_the_estimate():
    factors = [create_diagonal_factor(scale) for scale in (1.0, 0.0, 2.0)]
    log_gains, squared_tangent = estimate_moments(factors)
    assert log_gains == approx([0.0, -math.inf, -math.inf])
    assert math.isnan(squared_tangent)


def test_infinite_factor_has_no_gain():
    log_gains, _ = estimate_moments([create_diagonal_factor(scale) for scale in (1.0, math.inf)])
    assert log_gains == approx([0.0, math.nan], nan_ok=True)
