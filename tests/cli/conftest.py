"""Fixtures that run the command line in a temporary directory, and models for it to load."""

import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from isometry.cli import main

FACTORY_SOURCE = """
from torch import nn

def build_deep_mlp():
    print("text that the factory prints")
    layers = (part for _ in range(30) for part in (nn.Linear(16, 16), nn.Tanh()))
    return nn.Sequential(*layers, nn.Linear(16, 2))

def build_deep_cnn():
    layers = (part for _ in range(24) for part in (nn.Conv2d(3, 3, 3, 1, 1), nn.Tanh()))
    return nn.Sequential(*layers)

def build_small_mlp():
    return nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 2, bias=False))

def build_trained_mlp():
    layers = (part for _ in range(2) for part in (nn.Linear(64, 64), nn.Tanh()))
    model = nn.Sequential(*layers, nn.Linear(64, 2))
    model[2].weight.data += model[0].weight.data.T  # Training aligns consecutive layers.
    return model
"""


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """A function that runs the command line in `tmp_path` and returns a `CommandResult`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_command


@pytest.fixture
def factories(cli):
    """The module `cli_factories`, which is importable only through the working directory."""
    Path("cli_factories.py").write_text(FACTORY_SOURCE)


@pytest.fixture
def llama_directory(cli):
    """A Hugging Face directory with a small Llama model and no tokenizer."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, vocab_size=40, tie_word_embeddings=True, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained("llama")
    return Path("llama")
