import pytest

import isometry as iso


def test_convergence_rate_is_about_one_half():
    study = iso.converge(iso.mlp(2), widths=(16, 64, 256), trials=8, seed=0)
    assert study.rate == pytest.approx(0.55, abs=0.15)


def test_single_width_is_rejected():
    with pytest.raises(iso.InvalidInput, match="at least two different"):
        iso.converge(iso.mlp(2), widths=(16, 16))
