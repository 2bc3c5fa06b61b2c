from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import isometry as iso
from isometry.spectrum.sample import create_sample_spectrum


@pytest.fixture(scope="module", params=["critical tanh", "gaussian relu"])
def network(request):
    if request.param == "critical tanh":
        return iso.critical("tanh", 2)
    return iso.mlp(2, "relu", weights="gaussian")


@pytest.fixture(scope="module")
def prediction(network):
    return iso.predict(network)


@pytest.fixture(scope="module")
def samples(network):
    """60 samples of 8 trials each, resampled from 120 trials."""
    rng = np.random.default_rng(0)
    trials = np.array(iso.simulate(network, 256, trials=120, seed=0).trials)
    return [
        create_sample_spectrum(trials[rng.choice(120, 8, replace=False)], width=256, error=0.0)
        for _ in range(60)
    ]


def compute_acceptance_rate(spectrum, samples):
    return np.mean([iso.compare(spectrum, sample).consistent for sample in samples])


def test_correct_prediction_is_accepted(prediction, samples):
    assert compute_acceptance_rate(prediction, samples) >= 0.95


@pytest.mark.parametrize("factor", [0.8, 1.25])
def test_wrong_mean_is_rejected(network, samples, factor):
    scaled_network = iso.Network(
        [*network.layers, iso.Dense(sigma_w=factor**0.5)], input_variance=network.input_variance
    )
    assert compute_acceptance_rate(iso.predict(scaled_network), samples[:20]) <= 0.1


@pytest.mark.parametrize("factor", [0.8, 1.25])
def test_wrong_spread_is_rejected(prediction, samples, factor):
    wrong_prediction = replace(prediction, spread=factor * prediction.spread)
    assert compute_acceptance_rate(wrong_prediction, samples[:20]) <= 0.1


def test_distances_between_samples_match_scipy():
    first, second = (iso.simulate(iso.mlp(depth, "relu"), 50, 2, seed=0) for depth in (2, 3))
    comparison = iso.compare(first, second)
    values = first.singular_values.values, second.singular_values.values
    assert comparison.ks == pytest.approx(stats.ks_2samp(*values).statistic)
    assert comparison.wasserstein == pytest.approx(stats.wasserstein_distance(*values))


@pytest.fixture(scope="module")
def tanh_spectra():
    return iso.predict(iso.mlp(3)), iso.simulate(iso.mlp(3), 50, seed=0)


def test_distance_from_prediction_matches_scipy(tanh_spectra):
    predicted, sample = tanh_spectra
    expected = stats.kstest(sample.singular_values.values, predicted.singular_values.cdf).statistic
    assert iso.compare(sample, predicted).ks == pytest.approx(expected, abs=1e-7)


def test_comparison_is_symmetric(tanh_spectra):
    assert iso.compare(*tanh_spectra) == iso.compare(*reversed(tanh_spectra))


def test_scaled_isometry_matches_its_atom():
    network = iso.mlp(5, "linear", sigma_w=1.1)
    comparison = iso.compare(iso.predict(network), iso.simulate(network, 30, seed=0))
    assert comparison.ks == 0
    assert comparison.consistent


def test_sufficient_width_is_not_flagged():
    network = iso.mlp(40, "relu")
    assert not iso.compare(iso.predict(network), iso.simulate(network, 32, seed=0)).too_narrow


def test_insufficient_width_is_flagged():
    network = iso.mlp(200, "relu")
    comparison = iso.compare(iso.predict(network), iso.simulate(network, 32, seed=0))
    assert comparison.too_narrow
    assert "at least 40" in comparison.note
