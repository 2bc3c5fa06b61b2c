import argparse
import os
import resource
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from isometry.cli.checkpoints import WeightWriter
from isometry.cli.models import open_model

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 20,
}
MLP = ["cli_factories:build_small_mlp", "--input-shape", "8,8"]


def find_changed_keys(original):
    """Return the keys of `original` whose values differ in the file that `init` wrote."""
    output = load_file("new.safetensors")
    assert output.keys() == original.keys()
    assert all(output[key].dtype == original[key].dtype for key in original)
    return {key for key in original if not torch.equal(output[key], original[key])}


def reinitialize_only(cli, pattern, *arguments):
    result = cli("init", *arguments, "--only", pattern, "--output", "new.safetensors")
    assert result.status == 0, result.stderr


@pytest.fixture
def bert_weights(cli):
    """Weights as on the hub: legacy names, and a pooler that the configured class lacks."""
    torch.manual_seed(0)
    model = transformers.BertForPreTraining(transformers.BertConfig(**SIZES))
    model.save_pretrained("bert")
    model.config.architectures = ["BertForMaskedLM"]
    model.config.save_pretrained("bert")
    weights = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma"): value.double() * (1 + 1e-12)
        for key, value in load_file("bert/model.safetensors").items()
    }
    save_file(weights, "bert/model.safetensors", {"format": "pt"})
    return weights


@pytest.mark.parametrize(
    "arguments", [["bert"], ["bert/config.json", "--checkpoint", "bert/model.safetensors"]]
)
def test_init_keeps_tensors_that_the_class_lacks(cli, bert_weights, arguments):
    selected = "bert.encoder.layer.0.intermediate.dense.weight"
    reinitialize_only(cli, selected, *arguments, "--input-shape", "2,8")
    assert find_changed_keys(bert_weights) == {selected}


def test_init_keeps_the_names_of_a_base_model_checkpoint(cli):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=20)
    model = transformers.GPT2Model(config)
    model.save_pretrained("gpt2", max_shard_size="20KB")
    config.architectures = ["GPT2LMHeadModel"]
    config.save_pretrained("gpt2")
    reinitialize_only(cli, "transformer.h.0.mlp.c_fc.weight", "gpt2", "--input-shape", "2,8")
    assert find_changed_keys(model.state_dict()) == {"h.0.mlp.c_fc.weight"}


def test_init_keeps_the_layout_of_fused_experts(cli):
    config = transformers.MixtralConfig(num_key_value_heads=2, num_local_experts=2, **SIZES)
    transformers.MixtralForCausalLM(config).save_pretrained("mixtral")
    reinitialize_only(cli, "*.experts.down_proj", "mixtral", "--input-shape", "2,8")
    assert find_changed_keys(load_file("mixtral/model.safetensors")) == {
        f"model.layers.0.block_sparse_moe.experts.{index}.w2.weight" for index in range(2)
    }


def test_init_rejects_quantized_weights(cli):
    config = transformers.LlamaConfig(**SIZES)
    transformers.LlamaForCausalLM(config).save_pretrained("llama")
    config.quantization_config = {"quant_method": "fp8"}
    config.save_pretrained("llama")
    result = cli("init", "llama", "--only", "lm_head", "--output", "new.safetensors")
    assert "need unquantized weights" in result.stderr


@pytest.fixture
def mlp_weights(factories):
    generator = torch.Generator().manual_seed(0)
    first_weight = (torch.randn(8, 8, generator=generator) / 3).bfloat16()
    return {
        "0.weight": first_weight,
        "2.weight": torch.randn(2, 8, generator=generator).half(),
        "decoder.weight": first_weight.t(),
        "step_count": torch.tensor(7),
    }


def test_init_keeps_the_format_of_a_trainer_checkpoint(cli, mlp_weights):
    state = {f"module.{key}": value for key, value in mlp_weights.items()}
    torch.save({"state_dict": state, "epoch": 3}, "last.ckpt")
    reinitialize_only(cli, "0", *MLP, "--checkpoint", "last.ckpt")
    assert find_changed_keys(state) == {"module.0.weight"}


def test_unused_tensors_are_reported(cli, mlp_weights):
    torch.save(mlp_weights, "weights.pt")
    result = cli("diagnose", *MLP, "--checkpoint", "weights.pt")
    assert result.status == 0
    assert "does not use decoder.weight, step_count" in result.stderr


def test_extra_tensor_of_an_existing_layer_is_rejected(cli, mlp_weights):
    torch.save(mlp_weights | {"0.bias": torch.ones(8)}, "weights.pt")
    result = cli("diagnose", *MLP, "--checkpoint", "weights.pt")
    assert result.status == 2
    assert "0.bias" in result.stderr


@pytest.mark.parametrize("is_fresh", [True, False])
def test_tied_weights_load_strictly(llama_directory, is_fresh):
    with open_model("llama", 0, is_fresh, None) as loaded:
        writer = WeightWriter(loaded.model, loaded.read_weights())
    loaded.model.lm_head.weight.data.fill_(2)
    writer.save_weights(Path("new.safetensors"))
    model = transformers.LlamaForCausalLM(loaded.model.config)
    model.load_state_dict(load_file("new.safetensors"), strict=True)
    torch.testing.assert_close(model.state_dict(), loaded.model.state_dict(), rtol=0, atol=0)


def test_output_has_the_mode_of_an_ordinary_file(tmp_path):
    WeightWriter(torch.nn.Linear(2, 2), None).save_weights(tmp_path / "new.safetensors")
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "new.safetensors").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_failed_write_produces_only_an_error_line(cli, factories, monkeypatch):
    def save_with_size_limit(*arguments):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            save_file(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr("isometry.cli.checkpoints.save_file", save_with_size_limit)
    os.mkdir("output")
    result = cli("init", *MLP, "--output", "output/new.safetensors")
    assert result.status == 1
    assert len(result.stderr.splitlines()) == 1
    assert "new.safetensors" in result.stderr
    assert os.listdir("output") == []


@pytest.mark.parametrize("entry", ["state_dict", "model_state_dict"])
def test_training_checkpoint_with_saved_flags_loads(mlp_weights, entry):
    average = {key: 2 * value for key, value in mlp_weights.items()}
    flags = argparse.Namespace(lr=0.1)
    torch.save({"state_dict_ema": average, entry: mlp_weights, "args": flags}, "last.pth.tar")
    with open_model(MLP[0], 0, False, Path("last.pth.tar")) as loaded:
        assert torch.equal(loaded.model[0].weight, mlp_weights["0.weight"].float())


@pytest.fixture
def sharded_mixtral(cli):
    config = transformers.MixtralConfig(num_key_value_heads=2, num_local_experts=2, **SIZES)
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained("mixtral", max_shard_size="10KB")
    return model


@pytest.mark.parametrize("path", ["mixtral", "mixtral/model.safetensors.index.json"])
def test_sharded_checkpoint_loads(sharded_mixtral, path):
    with open_model("mixtral/config.json", 1, False, Path(path)) as loaded:
        state = loaded.model.state_dict()
    torch.testing.assert_close(state, sharded_mixtral.state_dict(), rtol=0, atol=0)


def test_output_cannot_overwrite_a_shard(cli, sharded_mixtral):
    arguments = ["mixtral/config.json", "--checkpoint", "mixtral/model.safetensors.index.json"]
    shard = next(Path("mixtral").glob("*.safetensors"))
    result = cli("init", *arguments, "--output", shard, "--overwrite")
    assert "would overwrite the input" in result.stderr
