import numpy as np
import pytest
from pytest import approx
from torch.nn import functional as F

import isometry as iso
from isometry.graph.activations import identify_activation, identify_block_activation

from support.tracing import parse_model, sample_input

POINTS = np.linspace(-3, 3, 7)


def test_a_constant_factor_becomes_the_gain():
    [block] = parse_model(lambda x: 3 * F.silu(x), sample_input(2, 8)).blocks
    assert identify_block_activation(block) == (iso.activation("silu"), approx(3))


@pytest.mark.parametrize(("name", "parameter"), [("leaky_relu", 0.3), ("elu", 0.5), ("sin", 30)])
def test_the_parameter_of_an_activation_is_fitted(name, parameter):
    expected = iso.activation(name, parameter)
    actual, _ = identify_activation(lambda x: (expected(x), expected.compute_derivative(x)))
    assert actual.name == expected.name
    assert actual(POINTS) == approx(expected(POINTS))
