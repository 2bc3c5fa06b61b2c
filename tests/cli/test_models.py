import json
import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from isometry.cli.models import open_model

pytestmark = pytest.mark.usefixtures("factories")

FACTORY = "cli_factories:build_small_mlp"
SMALL_MLP = [FACTORY, "--input-shape", "8,8"]


class ExecutablePickle:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module.", "model."])
def test_trainer_checkpoint_with_a_wrapper_prefix_loads(prefix):
    weights = {"0.weight": torch.randn(8, 8), "2.weight": torch.randn(2, 8)}
    torch.save({"state_dict": {prefix + key: weights[key] for key in weights}}, "last.ckpt")
    with open_model(FACTORY, 0, False, Path("last.ckpt")) as loaded:
        torch.testing.assert_close(dict(loaded.model.state_dict()), weights, rtol=0, atol=0)


def test_code_in_a_checkpoint_is_not_executed(cli):
    Path("code.pt").write_bytes(pickle.dumps(ExecutablePickle(), protocol=2))
    assert "cannot read code.pt" in cli("diagnose", *SMALL_MLP, "--checkpoint", "code.pt").stderr
    assert not Path("executed").exists()


def test_code_in_a_repository_is_not_executed(cli):
    Path("custom").mkdir()
    Path("custom/code.py").write_text("import os; os.mkdir('executed')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    Path("custom/config.json").write_text(json.dumps(config))
    assert "custom code" in cli("diagnose", "custom").stderr
    assert not Path("executed").exists()


def test_text_without_tokenizer_files_is_rejected(cli, llama_directory):
    assert "--text needs" in cli("diagnose", llama_directory, "--text", "a b c").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json"], "no such model file or directory: missing.json"),
        ([*SMALL_MLP, "--checkpoint", "missing.pt"], "existing file, got missing.pt"),
        ([*SMALL_MLP, "--checkpoint", "other.safetensors"], "missing keys 0.weight"),
        ([*SMALL_MLP, "--checkpoint", "narrow.safetensors"], "shape mismatch for 0.weight"),
        ([*SMALL_MLP, "--html", "missing/report.html"], "directory missing does not exist"),
        ([*SMALL_MLP, "--text", "a b"], "mutually exclusive"),
        ([FACTORY], "--input-shape"),
        (["cli_factories:absent"], "cannot build cli_factories:absent"),
        (["builtins:dict"], "must return a PyTorch or Flax NNX module, got dict"),
        (["timm/resnet18"], "needs timm: install isometry's models extra"),
    ],
)
def test_invalid_model_produces_only_an_error_line(cli, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "timm", None)
    save_file({"other.weight": torch.ones(1)}, "other.safetensors")
    save_file({"0.weight": torch.ones(8, 4), "2.weight": torch.ones(2, 8)}, "narrow.safetensors")
    result = cli("diagnose", *arguments)
    assert result.status == 2
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 1
    assert message in result.stderr
