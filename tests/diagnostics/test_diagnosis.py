"""`diagnose` on whole models: stock architectures, injected faults, outputs and options."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn.functional import cross_entropy

import isometry as iso
import isometry.torch as isot
from isometry.diagnostics.diagnosis import diagnose_model
from isometry.diagnostics.thresholds import DEFAULT_THRESHOLDS
from isometry.graph.adapter import ExecutionMode
from isometry.graph.paths import is_within_module
from isometry.torch.adapter import TorchAdapter

from support.diagnostics import (
    SQUARE_MLP_WIDTH,
    ComposedModel,
    apply_first_action,
    create_healthy_mlp,
    create_orthogonal_mlp,
)
from support.gradients import assert_gradients_flow
from support.zoo import ZOO_MODELS
from support.zoo.faults import list_injected_faults

STOCK_ARCHITECTURES = (
    "gpt2", "llama", "gemma", "bert", "t5", "bart", "mixtral", "mamba", "vit", "resnet", "convnext",
    "whisper",
)  # fmt: skip
INJECTED_FAULTS = {
    f"{fault.architecture}-{fault.kind}": fault
    for fault in list_injected_faults()
    if fault.architecture in ("gpt2", "llama", "resnet")
}
HOOK_FAULT_KINDS = ("detached_branch", "zero_multiplier")  # these are in the code, not the weights


@pytest.mark.parametrize("name", STOCK_ARCHITECTURES, scope="class")
class TestStockModel:
    @pytest.fixture(scope="class")
    @staticmethod
    def model_and_batch(name):
        return ZOO_MODELS[name].build_model()

    def test_is_healthy(self, model_and_batch):
        assert isot.diagnose(*model_and_batch).verdict == "healthy"

    def test_is_healthy_after_init(self, model_and_batch):
        model, x = copy.deepcopy(model_and_batch)
        assert isot.init_(model, x, seed=0).verdict == "healthy"
        assert_gradients_flow(model, x)


@pytest.mark.parametrize("fault", INJECTED_FAULTS.values(), ids=INJECTED_FAULTS, scope="class")
class TestInjectedFault:
    @pytest.fixture(scope="class")
    @staticmethod
    def model_and_batch(fault):
        return fault.build_model()

    @pytest.fixture(scope="class")
    @staticmethod
    def report(model_and_batch):
        return isot.diagnose(*model_and_batch)

    def test_is_the_first_finding(self, fault, model_and_batch, report):
        model, _ = model_and_batch
        finding = report.findings[0]
        assert finding.is_fault == fault.is_fault
        assert any(is_within_module(finding.layer, path) for path in fault.expected_paths)
        assert finding.parameters
        assert set(finding.parameters) <= dict(model.named_parameters()).keys()

    def test_is_cleared_by_its_action(self, fault, model_and_batch, report):
        model, x = copy.deepcopy(model_and_batch)
        finding = report.findings[0]
        if fault.kind in HOOK_FAULT_KINDS:
            assert not finding.action.changes_parameters
            for module in model.modules():
                module._forward_hooks.clear()
        else:
            apply_first_action(model, report)
        fixed_report = isot.diagnose(model, x)
        assert fixed_report.verdict == "healthy"
        assert finding.title not in {remaining.title for remaining in fixed_report.findings}

    def test_is_cleared_by_init_if_suggested(self, fault, model_and_batch, report):
        finding = report.findings[0]
        assert finding.suggests_init == (fault.kind not in HOOK_FAULT_KINDS)
        if finding.suggests_init:
            model, x = copy.deepcopy(model_and_batch)
            isot.init_(model, x, seed=0)
            fixed_report = isot.diagnose(model, x)
            assert fixed_report.verdict == "healthy"
            assert finding.kind not in {remaining.kind for remaining in fixed_report.findings}


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("transformer.h.1.mlp.c_proj.bias", lambda value: 1e3 * torch.randn_like(value)),
        ("transformer.ln_f.weight", lambda value: 300 * value),
        ("transformer.wte.weight", lambda value: value[:1].expand_as(value)),
        ("transformer.h.1.attn.c_attn.weight", torch.zeros_like),
    ],
)
def test_action_targets_the_corrupted_parameter(name, corrupt):
    model, x = ZOO_MODELS["gpt2"].build_model()
    parameter = model.get_parameter(name)
    parameter.data = corrupt(parameter.data).clone()
    report = isot.diagnose(model, x)
    assert report.layer == name.rpartition(".")[0]
    assert report.findings[0].action.names == (name,)
    assert repr(name) in report.fix
    apply_first_action(model, report)
    assert isot.diagnose(model, x).verdict == "healthy"


def test_layer_statistics_agree_with_the_theory(framework):
    model = create_orthogonal_mlp(framework, framework.xp.tanh, [1.3] * 5)
    report = framework.api.diagnose(model, framework.sample_normal(16, SQUARE_MLP_WIDTH))
    theory = iso.propagate(iso.mlp(5, sigma_w=1.3))
    layer_spreads = np.diff(theory.spread, prepend=0)
    variances = [1.3**2 * layer.signal**2 for layer in report.layers[:-1]]
    assert [layer.gain for layer in report.layers] == approx(theory.chi, rel=0.12)
    assert [layer.spread for layer in report.layers] == approx(layer_spreads, rel=0.3)
    assert variances == approx(theory.q[1:], rel=0.1)
    assert report.spread == approx(theory.spread[-1], rel=0.25)


def test_checks_read_the_thresholds_of_their_context():
    thresholds = replace(DEFAULT_THRESHOLDS, max_logit_std=1e-3)
    with TorchAdapter(*create_healthy_mlp(), ExecutionMode.CURRENT) as adapter:
        assert diagnose_model(adapter, thresholds=thresholds).verdict == "large logits"


def test_leading_mask_is_not_the_input():
    model, x = ZOO_MODELS["bert"].build_model()
    token_ids = x["input_ids"][:2, :4]
    expected = isot.diagnose(model, token_ids).log_mean
    for mask in (torch.ones_like(token_ids), torch.ones(token_ids.shape)):
        report = isot.diagnose(model, {"attention_mask": mask, "input_ids": token_ids})
        assert report.log_mean == approx(expected)


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, _ = create_healthy_mlp(seed=0)
        self.critic, _ = create_healthy_mlp(seed=1)

    def forward(self, x):
        return torch.distributions.Categorical(logits=self.actor(x)), self.critic(x)[:, :1]


def test_every_output_is_diagnosed():
    model = ActorCritic()
    x = torch.randn(16, 32)
    assert isot.diagnose(model, x).verdict == "healthy"
    model.critic[4].weight.data *= 1e4
    assert isot.diagnose(model, x).layer == "critic.4"
    model.critic[2].bias.data -= 100
    assert isot.diagnose(model, x).layer == "critic.2"


def test_every_output_is_measured():
    spectrum = isot.measure(ActorCritic(), torch.randn(1, 32))
    assert len(spectrum.singular_values.values) == 5 + 1


@pytest.mark.parametrize(
    "forward",
    [
        lambda body, head, x: head(body(x)).masked_fill(x[:, :5] > 1, -1e9),
        lambda body, head, x: head(body(x)).masked_fill(x[:, :5] > 1, -math.inf),
        lambda body, head, x: 500 * head(body(x)) + 1000,
        lambda body, head, x: (head(body(x)), head(body(x).detach())),
    ],
    ids=["finite mask", "infinite mask", "rescaled output", "detached second output"],
)
def test_common_output_transform_is_healthy(forward):
    model, x = create_healthy_mlp(nn.Tanh)
    assert isot.diagnose(ComposedModel(forward, model[:-1], model[-1]), x).verdict == "healthy"


def test_loss_statistics_agree_with_autograd():
    model, x = create_healthy_mlp(nn.Tanh)
    labels = torch.randint(5, (64,))
    report = isot.diagnose(model, x, loss=lambda logits: cross_entropy(logits, labels))
    assert all(parameter.grad is None for parameter in model.parameters())
    loss = cross_entropy(model(x), labels)
    loss.backward()
    expected = {
        name: float(parameter.grad.norm() / parameter.data.norm())
        for name, parameter in model.named_parameters()
    }
    assert report.loss == approx(loss.item())
    assert report.gradients == approx(expected, rel=1e-4)


def test_non_scalar_loss_is_rejected():
    with pytest.raises(iso.InvalidInput, match="one real number"):
        isot.diagnose(*create_healthy_mlp(nn.Tanh), loss=torch.tanh)


def test_nan_weight_raises_with_its_layer():
    model, x = create_healthy_mlp()
    model[2].weight.data[0, 0] = math.nan
    with pytest.raises(iso.UnsupportedModel, match="NaN first appears in layer '2'"):
        isot.diagnose(model, x)


def test_sparse_gradient_agrees_with_the_dense_one():
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    x = torch.randint(9, (4, 3))
    expected = isot.diagnose(model, x, loss=torch.std).gradients
    model[0].sparse = True
    assert isot.diagnose(model, x, loss=torch.std).gradients == approx(expected)
