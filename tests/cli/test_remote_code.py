import json
import os
from unittest import mock

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

from isometry.cli.models import open_model
from isometry.errors import InvalidInput

KERNEL = "kernels-community/flash-attn2"
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 16,
}


@pytest.fixture(autouse=True)
def kernel_loader(monkeypatch):
    """A mock of every function through which Transformers loads a kernel."""
    loader = mock.Mock(side_effect=RuntimeError("a kernel was requested"))
    for name in ("get_kernel", "get_kernel_hub", "_kernels_kernelize"):
        monkeypatch.setattr(hub_kernels, name, loader, raising=False)
    yield loader
    loader.assert_not_called()


def save_model(directory, **config_values):
    config = transformers.MixtralConfig(num_local_experts=2, **SIZES)
    transformers.MixtralForCausalLM(config).save_pretrained(directory)
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config_values))
    return str(directory)


@pytest.mark.parametrize("is_fresh", [False, True])
@pytest.mark.parametrize(
    "config_values",
    [
        {},
        {"attn_implementation": KERNEL},
        {"attn_implementation": f"paged|{KERNEL}"},
        {"attn_implementation": {"": KERNEL}},
        {"attn_implementation": "flash_attention_2"},
        {"_attn_implementation": KERNEL},
        {"per_layer_config": {"0": {"_attn_implementation": KERNEL}}},
        {"experts_implementation": "sonicmoe"},
        {"auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Model"}},
        {"quantization_config": {"quant_method": "mxfp4"}},
        {"quantization_config": {"quant_method": "fp8"}},
    ],
    ids=str,
)
def test_model_runs_without_the_requested_code(tmp_path, config_values, is_fresh):
    with open_model(save_model(tmp_path, **config_values), 0, is_fresh, None) as loaded:
        assert loaded.model(torch.tensor([[1, 2]])).logits.isfinite().all()


def test_sub_config_cannot_request_a_kernel(tmp_path):
    sub_config = SIZES | {"attn_implementation": KERNEL, "image_size": 8, "patch_size": 4}
    values = {
        "model_type": "llava",
        "attn_implementation": {"text_config": KERNEL},
        "text_config": sub_config | {"model_type": "llama"},
        "vision_config": sub_config | {"model_type": "clip_vision_model"},
    }
    (tmp_path / "config.json").write_text(json.dumps(values))
    with open_model(str(tmp_path), 0, True, None) as loaded:
        assert loaded.model.config.text_config._attn_implementation == "sdpa"


def test_builtin_attention_is_kept(tmp_path):
    with open_model(save_model(tmp_path, attn_implementation="eager"), 0, False, None) as loaded:
        assert loaded.model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    "quantization", [{"quant_method": "eetq"}, {"quant_method": "fp8", "load_in_4bit": True}]
)
def test_quantization_that_needs_a_kernel_is_rejected(cli, tmp_path, quantization):
    result = cli("diagnose", save_model(tmp_path, quantization_config=quantization))
    assert result.status == 2
    assert "quant_method=" in result.stderr


def test_loader_is_blocked_while_the_model_is_in_use(tmp_path):
    with open_model(save_model(tmp_path), 0, True, None), pytest.raises(InvalidInput):
        hub_kernels.get_kernel_hub(KERNEL)


def test_environment_is_restored(tmp_path, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    with open_model(save_model(tmp_path), 0, True, None):
        pass
    assert os.environ["USE_HUB_KERNELS"] == "YES"
