"""Dropout masks next to skip connections, compared with simulations."""

import numpy as np
import pytest
from pytest import approx

import isometry as iso
from isometry import Dense, Dropout, Network, Repeat, Residual

RELU = Dense(None, "relu", sigma_w=2**0.5)
EXPOSED_MASKS = {
    "between-blocks": [Repeat([Residual([Dense()], 0.1), Dropout(0.3)], 3)],
    "after-relu-then-block": [RELU, Residual([Dense()], 0.3), Dropout(0.4), Dropout(0.2)],
    "after-relu-branch": [Residual([RELU], 2.0), iso.RMSNorm(), Dropout(0.5)],
    "start-of-branch": [RELU, Residual([Dropout(0.6), Dense()], 2.0)],
    "inside-branch": [Residual([RELU, Residual([Dense()], 0.2), Dropout(0.5)], 3.0)],
}


@pytest.fixture(scope="module", params=EXPOSED_MASKS)
def exposed_network(request):
    return Network(EXPOSED_MASKS[request.param])


@pytest.fixture(scope="module")
def prediction(exposed_network):
    return iso.predict(exposed_network)


@pytest.fixture(scope="module")
def sample(exposed_network):
    return iso.simulate(exposed_network, 400, trials=12, seed=0)


def test_exposed_mask_has_the_simulated_spread(prediction, sample):
    assert prediction.spread == approx(sample.spread, rel=0.05)


def test_cdf_error_bounds_the_distance_from_the_simulation(prediction, sample):
    assert iso.compare(prediction, sample).ks < prediction.cdf_error


def test_propagate_includes_the_excess_spread(exposed_network, prediction):
    assert iso.propagate(exposed_network).spread[-1] == approx(prediction.spread)


@pytest.mark.parametrize(
    "layers",
    [
        [RELU, Dropout(0.5), Repeat([Residual([RELU, Dropout(0.5)], 0.5)], 3)],
        [Dense(), Repeat([Residual([Dropout(0.3), RELU, Dense()], 0.5)], 3), Dropout(0.5)],
    ],
)
def test_masks_separated_by_weights_are_free(layers):
    network = Network(layers)
    spectrum = iso.predict(network)
    assert iso.propagate(network, None).spread[-1] == approx(spectrum.spread, rel=1e-9)
    assert iso.compare(spectrum, iso.simulate(network, 256, trials=6, seed=0)).consistent


def test_tiny_dropout_rates_accumulate_over_a_million_blocks():
    """The blocks barely mix the units, so the masks act as one that keeps a fraction of 1 / e."""
    network = Network([Repeat([Residual([Dense()], 1e-5), Dropout(1e-6)], 10**6)])
    assert iso.predict(network).spread == approx(np.e - 1, rel=1e-3)
