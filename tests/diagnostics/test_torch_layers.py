"""`diagnose` locates faults in the first layer and in layers that are not modules."""

import pytest
import torch

import isometry.torch as isot

from support.torch_reference import FunctionalModel, build_mlp


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


@pytest.fixture
def healthy_case():
    model, x = build_mlp(4, width=64), torch.randn(16, 64)
    isot.init_(model, x, seed=0)
    return model, x


def test_fault_in_functional_layer_names_its_operation(healthy_case):
    backbone, x = healthy_case
    weight = torch.randn(64, 64) * 1e-4
    model = FunctionalModel(
        lambda layers, x: torch.einsum("bi,oi->bo", layers[0](x), weight).tanh(), backbone
    )
    assert isot.diagnose(model, x).layer == "einsum"


@pytest.mark.parametrize(("value", "verdict"), [(0.01, "ill-conditioned"), (0.0, "vanishing")])
def test_constant_first_layer_is_a_fault(healthy_case, value, verdict):
    model, x = healthy_case
    model[0].weight.data.fill_(value)
    report = isot.diagnose(model, x)
    assert report.verdict == verdict
    assert report.layer == "0"
