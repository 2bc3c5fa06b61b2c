import numpy as np
import pytest

from isometry.studies import CLAIMS

WIDTHS = (24, 96, 384)


@pytest.mark.parametrize(
    "name", ["almost_sure_convergence", "replacement", "one_layer_step", "universality"]
)
def test_distances_decrease_below_the_control(name):
    claim = CLAIMS[name](WIDTHS)
    [(_, control)] = claim.controls.values()
    for _, distances in claim.curves.values():
        assert distances[-1] < min(distances[0] / 2, control[-1] / 1.5)


@pytest.fixture(scope="module")
def equation_claim():
    return CLAIMS["functional_equation"]()


def test_corrected_equation_holds(equation_claim):
    _, residuals = equation_claim.curves["corrected"]
    assert residuals.max() < 1e-11


def test_printed_equation_fails(equation_claim):
    _, residuals = equation_claim.controls["as printed"]
    assert residuals.min() > 0.1


def test_inner_factor_is_haar():
    claim = CLAIMS["factorisation"](WIDTHS)
    _, expected_cdf = claim.exact["Haar on SO(3)"]
    for _, cdf in claim.curves.values():
        assert np.abs(cdf - expected_cdf).max() < 0.04


def test_removing_a_row_moves_the_spectrum_by_one_over_width():
    [(widths, distances)] = CLAIMS["dropping_a_row"](WIDTHS).curves.values()
    assert (widths * distances < 2.1).all()


def test_only_orthogonal_weights_bound_the_spread():
    (_, orthogonal), (depths, gaussian) = CLAIMS["bounded_spread"]((128,)).curves.values()
    assert orthogonal == pytest.approx(1, abs=0.2)
    assert gaussian == pytest.approx(depths, rel=0.4)
