"""`measure(per_block=True)`: the blocks that it finds, and their spectra."""

import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from torch import nn

import isometry as iso
import isometry.torch as isot

TOKEN_IDS = torch.tensor([[3, 7, 1]])
LAYER_NAMES = ["transformer.h.0", "transformer.h.1"]


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(4, 4)
        self.activation = nn.Tanh()

    def forward(self, x):
        return self.activation(x + self.branch(x))


@pytest.fixture(scope="module")
def gpt2():
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 11, "initializer_range": 0.3}
    config = transformers.GPT2Config(attn_implementation="eager", use_cache=False, **sizes)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture(scope="module")
def gpt2_spectra(gpt2):
    return isot.measure(gpt2, TOKEN_IDS, per_block=True)


def test_blocks_of_a_language_model_are_its_layers(gpt2_spectra):
    assert list(gpt2_spectra) == LAYER_NAMES


@pytest.mark.parametrize("index", [0, 1])
def test_transformer_layer_matches_autograd(gpt2, gpt2_spectra, index):
    x = gpt2(TOKEN_IDS, output_hidden_states=True).hidden_states[index].detach()
    mask = torch.full((1, 1, 3, 3), -torch.inf).triu(1)
    jacobian = torch.func.jacrev(lambda x: gpt2.transformer.h[index](x, attention_mask=mask))(x)
    expected = np.linalg.svdvals(jacobian.detach().reshape(24, 24).numpy())[::-1]
    assert gpt2_spectra[LAYER_NAMES[index]].singular_values.values == approx(expected, rel=1e-3)


def test_lanczos_estimate_of_a_block_matches_between(gpt2):
    options = {"method": "lanczos", "tolerance": 0.05, "seed": 3}
    name = LAYER_NAMES[1]
    actual = isot.measure(gpt2, TOKEN_IDS, per_block=True, **options)[name]
    expected = isot.measure(gpt2, TOKEN_IDS, between=(name, name), **options)
    assert actual.log_mean == approx(expected.log_mean, abs=1e-5)
    assert actual.log_mean_error == approx(expected.log_mean_error, rel=1e-3)


def test_layer_of_a_plain_stack_includes_its_activation(framework):
    model = framework.create_mlp([4, 4, 4], framework.xp.tanh)
    x = framework.sample_normal(1, 4)
    spectra = framework.api.measure(model, x, per_block=True)
    assert list(spectra) == ["layers.0", "layers.1"]
    for layer, spectrum in zip(model.layers, spectra.values(), strict=True):
        x = framework.xp.tanh(layer(x))
        jacobian = (1 - framework.to_numpy(x).T ** 2) * framework.get_weight(layer)
        assert spectrum.singular_values.values == approx(np.linalg.svdvals(jacobian)[::-1], 1e-3)


def test_shared_module_has_one_block_per_call():
    block = ResidualBlock()
    spectra = isot.measure(nn.Sequential(block, block), torch.randn(2, 4), per_block=True)
    assert {name: len(item.trials) for name, item in spectra.items()} == {"0": 2, "0#2": 2}


def test_block_includes_an_activation_module_that_it_shares():
    model = nn.Sequential(ResidualBlock(), ResidualBlock())
    model[1].activation = model[0].activation
    x = torch.randn(1, 4)
    expected = isot.measure(model, x, between=("1", "1"))
    assert isot.measure(model, x, per_block=True)["1"].log_mean == approx(expected.log_mean)


def test_decoder_layer_includes_its_cross_attention():
    layer = nn.TransformerDecoderLayer(4, 1, 4, batch_first=True, norm_first=True)
    x = (torch.randn(1, 2, 4), torch.randn(1, 3, 4))
    spectra = isot.measure(nn.TransformerDecoder(layer, 2), x, per_block=True)
    assert list(spectra) == ["layers.0", "layers.1"]


def test_per_block_rejects_between():
    with pytest.raises(iso.InvalidInput, match="between=None"):
        isot.measure(ResidualBlock(), torch.ones(1, 4), per_block=True, between=("branch",) * 2)


def test_per_block_rejects_a_model_without_weights():
    with pytest.raises(iso.UnsupportedModel, match="weight layer"):
        isot.measure(nn.Tanh(), torch.ones(1, 4), per_block=True)


@pytest.mark.parametrize(
    ("is_terminal", "progress", "expects_bar"),
    [(True, None, True), (True, False, False), (False, None, False)],
)
def test_progress_bar_requires_a_terminal(capsys, monkeypatch, is_terminal, progress, expects_bar):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    isot.measure(nn.Linear(2, 2), torch.ones(1, 2), per_block=True, progress=progress)
    assert ("Measuring" in capsys.readouterr().err) == expects_bar
