import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from isometry.cli.models import open_model

pytestmark = pytest.mark.usefixtures("factories")

DEEP_MLP = ["cli_factories:build_deep_mlp", "--input-shape", "8,16"]
SMALL_MLP = ["cli_factories:build_small_mlp", "--input-shape", "8,8"]
TRAINED_MLP = ["cli_factories:build_trained_mlp", "--input-shape", "8,64"]
OUTPUT = ["--output", "new.safetensors"]


def test_diagnose_prints_a_fault_as_json_with_status_0(cli):
    arguments = ["cli_factories:build_deep_cnn", "--input-shape", "1,3,8,8", "--plot", "report.svg"]
    result = cli("diagnose", *arguments, "--json")
    assert result.status == 0
    assert json.loads(result.stdout)["verdict"] == "vanishing"
    assert result.stderr == ""
    assert Path("report.svg").exists()


def test_check_exits_with_status_3_on_a_fault(cli):
    result = cli("diagnose", *DEEP_MLP, "--check", "--json")
    assert result.status == 3
    assert json.loads(result.stdout)["verdict"] != "healthy"


def test_init_writes_weights_that_pass_the_check(cli):
    assert cli("init", *DEEP_MLP, *OUTPUT).status == 0
    assert cli("diagnose", *DEEP_MLP, "--check", "--checkpoint", "new.safetensors").status == 0


def test_init_keeps_an_existing_output(cli):
    Path("new.safetensors").write_bytes(b"original")
    assert "--overwrite" in cli("init", *SMALL_MLP, *OUTPUT).stderr
    assert Path("new.safetensors").read_bytes() == b"original"


def test_overwrite_replaces_an_existing_output(cli):
    Path("new.safetensors").write_bytes(b"original")
    assert cli("init", *SMALL_MLP, *OUTPUT, "--overwrite").status == 0
    assert load_file("new.safetensors").keys() == {"0.weight", "2.weight"}


def test_error_about_trained_weights_names_the_flags(cli):
    result = cli("init", *TRAINED_MLP, *OUTPUT)
    assert result.status != 0
    assert "--only" in result.stderr
    assert "--force" in result.stderr
    assert not Path("new.safetensors").exists()


@pytest.mark.parametrize("flag", ["--only", "--exclude"])
def test_error_about_an_unmatched_pattern_names_the_flag(cli, flag):
    result = cli("init", *SMALL_MLP, *OUTPUT, flag, "absent")
    assert result.status == 2
    assert f"{flag} 'absent' matches no parameter" in result.stderr


def test_force_reinitializes_trained_weights(cli):
    assert cli("init", *TRAINED_MLP, *OUTPUT, "--force").status == 0


def test_exclude_reinitializes_the_other_trained_weights(cli):
    with open_model(TRAINED_MLP[0], 0, True, None) as loaded:
        original = loaded.model.state_dict()
    save_file(original, "trained.safetensors")
    arguments = [*TRAINED_MLP, *OUTPUT, "--checkpoint", "trained.safetensors", "--exclude", "4"]
    assert cli("init", *arguments).status == 0
    output = load_file("new.safetensors")
    assert {key for key in original if torch.equal(output[key], original[key])} == {
        "4.weight",
        "4.bias",
    }


def test_init_of_a_configuration_replaces_the_weights_beside_it(cli, llama_directory):
    output = ["--output", "llama/model.safetensors", "--overwrite"]
    assert cli("init", "llama/config.json", "--input-shape", "2,8", *output).status == 0
    model = transformers.LlamaForCausalLM.from_pretrained(llama_directory).model
    assert torch.linalg.cond(model.layers[0].mlp.up_proj.weight) < 1.5


def test_diagnose_tokenizes_texts_with_the_tokenizer_of_the_model(cli, llama_directory):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate("?abcd")}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("llama")
    result = cli("diagnose", "llama", "--text", "a b c d", "--text", "d c a", "--json")
    assert result.status == 0
    assert json.loads(result.stdout)["attention"][1]["name"] == "model.layers.1.self_attn"


def test_html_option_writes_the_report_page(cli):
    assert cli("diagnose", *SMALL_MLP, "--html", "report.html").status == 0
    assert f"<h1>{SMALL_MLP[0]}</h1>" in Path("report.html").read_text()
