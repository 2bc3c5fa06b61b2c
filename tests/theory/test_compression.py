"""Compressed layers must give the same law as the layers that they replace."""

import math

import numpy as np
import pytest

import isometry as iso
from isometry.theory import jacobian_factors
from isometry.theory.rules import residual


@pytest.mark.parametrize(
    "network",
    [
        iso.mlp(60, "tanh", sigma_w=0.9, input_variance=9.0),
        iso.mlp(300, "hard_tanh", sigma_w=1.02, sigma_b=0.02),
        iso.mlp(40, "tanh", residual=0.4),
    ],
)
def test_gauss_nodes_preserve_the_law(network, monkeypatch):
    law = iso.predict(network).log_singular_values
    zero_mass = law.atoms.get(-math.inf, 0.0)
    points = law.ppf(zero_mass + (1 - zero_mass) * np.linspace(0.001, 0.999, 15))
    for module in (jacobian_factors, residual):
        monkeypatch.setattr(module, "compress_points", lambda x, counts, refine_ends: (x, counts))
    uncompressed = iso.predict(network).log_singular_values
    np.testing.assert_allclose(law.pdf(points), uncompressed.pdf(points), rtol=1e-8)
    np.testing.assert_allclose(law.cdf(points), uncompressed.cdf(points), atol=1e-9, rtol=0)


def test_sparse_counts_preserve_the_law_of_mean_dependent_blocks(monkeypatch):
    block = iso.Residual([iso.LayerNorm(), iso.Dense(None, "relu")], 0.1)
    network = iso.Network([iso.Repeat([block], 200)])
    law = iso.predict(network).log_singular_values
    monkeypatch.setattr(residual, "sparsify_counts", lambda points, counts: counts)
    uncompressed = iso.predict(network).log_singular_values
    points = law.ppf(np.linspace(0.01, 0.99, 9))
    np.testing.assert_allclose(law.cdf(points), uncompressed.cdf(points), atol=1e-9, rtol=0)
    assert len(law.product.factors) < len(uncompressed.product.factors) / 2
