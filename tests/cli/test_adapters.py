import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from isometry.cli.models import open_model
from isometry.errors import InvalidInput

TOKENS = torch.arange(8)[None]
DOWN, UP = torch.randn(72, 4, generator=torch.Generator().manual_seed(0)).split([32, 40])


def save_adapter(up=UP, up_bias=None, **options):
    """Save an adapter of rank 4 for the head, which is tied to the token embedding.

    `up` and `up_bias` are the weight and bias of `lora_B`. `options` override its configuration.
    """
    Path("adapter").mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": "llama", "r": 4, "lora_alpha": 2}
    Path("adapter/adapter_config.json").write_text(json.dumps(config | options))
    factors = {"lora_A": DOWN.T.contiguous(), "lora_B": up.clone()}
    tensors = {f"base_model.model.lm_head.{name}.weight": factors[name] for name in factors}
    if up_bias is not None:
        tensors["base_model.model.lm_head.lora_B.bias"] = up_bias
    save_file(tensors, "adapter/adapter_model.safetensors")


@pytest.mark.parametrize(
    ("name", "checkpoint", "options", "scale"),
    [
        ("adapter", None, {}, 0.5),
        ("llama", Path("adapter"), {"use_rslora": True}, 1),
        ("llama/config.json", Path("adapter"), {"alpha_pattern": {"lm_head": 8}}, 2),
    ],
)
def test_merged_model_computes_the_adapter_output(
    llama_directory, name, checkpoint, options, scale
):
    save_adapter(**options)
    base = transformers.LlamaForCausalLM.from_pretrained(llama_directory)
    features = base.model(TOKENS).last_hidden_state
    expected = base.lm_head(features) + scale * features @ DOWN @ UP.T
    with open_model(name, 0, False, checkpoint) as loaded:
        torch.testing.assert_close(loaded.model(TOKENS).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"layer_replication": [[0, 1]]}, "layer_replication="),
        ({"up": UP[:1]}, "cannot merge LoRA factors"),
        ({"up_bias": torch.ones(len(UP)), "lora_bias": True}, r"B\.bias.* into lm_head"),
    ],
)
def test_unsupported_adapter_is_rejected(llama_directory, options, message):
    save_adapter(**options)
    with pytest.raises(InvalidInput, match=message), open_model("adapter", 0, False, None):
        pass


def test_output_cannot_overwrite_the_base_model(cli, llama_directory):
    save_adapter()
    result = cli("init", "adapter", "--output", "llama/model.safetensors", "--overwrite")
    assert "would overwrite the input" in result.stderr
