"""The approximate spectra of networks with positions, compared with simulations."""

import math

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from pytest import approx

import isometry as iso

GATED_BLOCK = iso.Residual([iso.RMSNorm(), iso.Gated(64), iso.Dense(32)])
NETWORKS = {
    "llama": iso.transformer(3, 32, 4, 24, causal=True, rotary=True, gated=True, norm="rms"),
    "post-norm": iso.transformer(3, 32, 4, 24, post_norm=True, logit_scale=0.5),
    "padded": iso.cnn(4, "tanh", pixels=24, weights="gaussian", sigma_w=1.2),
    "gated": iso.Network([GATED_BLOCK] * 3, input_width=32),
}


@pytest.fixture(scope="module", params=NETWORKS)
def network(request):
    return NETWORKS[request.param]


@pytest.fixture(scope="module")
def prediction(network):
    return iso.predict(network)


@pytest.fixture(scope="module")
def sample(network):
    return iso.simulate(network, 32 if network.position_count > 1 else 256, trials=4, seed=0)


def test_law_is_within_its_cdf_error_of_a_simulation(prediction, sample):
    comparison = iso.compare(prediction, sample)
    assert comparison.consistent
    assert comparison.ks < prediction.cdf_error < 0.07


def test_law_of_a_deeper_network_is_rejected(network, sample):
    deeper = iso.Network(
        network.layers * 4,
        input_width=network.input_width,
        tokens=network.tokens,
        pixels=network.pixels,
    )
    assert not iso.compare(iso.predict(deeper), sample).consistent


def test_spread_matches_a_simulation(prediction, sample):
    assert prediction.spread == approx(sample.spread, rel=0.3)


def test_law_has_the_exact_mean(prediction):
    assert prediction.eigenvalues.mean() == approx(math.exp(prediction.log_mean), rel=1e-9)


def test_band_along_the_token_mean_dominates_the_spread():
    spectrum = iso.predict(iso.transformer(12, tokens=512))
    law = spectrum.eigenvalues
    bulk_edge, band_value = law.ppf([1 - 4 / 512, 1 - 0.1 / 512])
    assert law.var() / law.mean() ** 2 == approx(spectrum.spread, rel=0.05)
    assert band_value > 5 * bulk_edge
    assert law.expect(lambda x: x * x * (x > bulk_edge)) > law.moment(2) / 2


@settings(max_examples=15)
@given(
    depth=st.integers(1, 40),
    tokens=st.sampled_from([1, 2, 3, 17, 1000]),
    flags=st.lists(st.booleans(), min_size=5, max_size=5),
    logit_scale=st.sampled_from([0.0, 0.3, 3.0, 1e3]),
    residual=st.sampled_from([1e-3, 0.3, 10.0]),
)
def test_any_transformer_has_a_valid_law(depth, tokens, flags, logit_scale, residual):
    options = dict(zip(("causal", "rotary", "qk_norm", "gated", "post_norm"), flags, strict=True))
    network = iso.transformer(
        depth, tokens=tokens, logit_scale=logit_scale, residual=residual, **options
    )
    spectrum, propagation = iso.predict(network), iso.propagate(network)
    levels = np.array([0.05, 0.5, 0.95])
    quantiles = spectrum.log_singular_values.ppf(levels)
    assert spectrum.log_singular_values.cdf(quantiles) == approx(levels, abs=1e-6)
    assert 2 * quantiles[1] < spectrum.log_mean + 1
    # A LayerNorm removes two of a token's 1,024 directions, which the limit does not include.
    assert spectrum.log_mean == approx(propagation.log_mean[-1] + math.log1p(-2 / 1024), abs=1e-9)
    assert not (np.abs(propagation.similarity) > 1 + 1e-9).any()
    assert not (propagation.entropy > math.log(tokens) + 1e-3).any()
