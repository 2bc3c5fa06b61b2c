from pathlib import Path

import pytest

import isometry as iso

INIT = "init --overwrite torch.nn:Tanh"


@pytest.fixture
def input_files(cli):
    """Inputs whose content is invalid, so a command that reads one reports a different error."""
    names = [
        "weights.safetensors",
        "photo.png",
        "net.toml",
        "guarded_factory.py",
        "model/config.json",
        "model/model.safetensors",
        "model/tokenizer.json",
        "trials/run.json",
        "hub/models--owner--name/blobs/0123",
    ]
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("original")
    Path("symlink.html").symlink_to("weights.safetensors")
    Path("hardlink.html").hardlink_to("model/model.safetensors")
    Path("model_link").symlink_to("model")
    Path("net.png").symlink_to("net.toml")
    Path("run.png").symlink_to("trials/run.json")
    Path("future_trial.png").symlink_to("trials/trial-000000.npy")
    Path("future_network.png").symlink_to("new.toml")
    return list(map(Path, names))


@pytest.mark.parametrize(
    "command",
    [
        "diagnose torch.nn:Tanh --checkpoint weights.safetensors --html weights.safetensors",
        "diagnose torch.nn:Tanh --checkpoint weights.safetensors --html symlink.html",
        "diagnose torch.nn:Tanh --checkpoint symlink.html --html model/../weights.safetensors",
        "diagnose torch.nn:Tanh --plot new.png --html ./new.png",
        "diagnose resnet18 --image photo.png --plot photo.png",
        "diagnose guarded_factory:build --html guarded_factory.py",
        "diagnose model --html hardlink.html",
        "diagnose model --html model_link/config.json",
        "diagnose model/config.json --html model/config.json",
        "diagnose model/config.json --html model/model.safetensors",
        "diagnose torch.nn:Tanh --html symlink.html",
        "predict --depth 2 --plot net.png",
        "diagnose model/config.json --text a --html model/tokenizer.json",
        "diagnose owner/name --html hub/models--owner--name/blobs/0123",
        f"{INIT} --checkpoint weights.safetensors --output weights.safetensors",
        f"{INIT} --output new.safetensors --html new.safetensors",
        "init model --only head --overwrite --output model/model.safetensors",
        "predict net.toml --plot net.png",
        "phase net.toml --plot net.png",
        "critical --depth 2 --save new.toml --plot future_network.png",
        "simulate --depth 2 --output new.png --plot new.png",
        "simulate --depth 2 --output trials --plot run.png",
        "verify --depth 2 --output trials --plot future_trial.png",
    ],
)
def test_colliding_output_is_rejected_before_any_work(cli, input_files, monkeypatch, command):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = cli(*command.split())
    assert result.status == 2
    assert "would overwrite" in result.stderr
    assert all(path.read_text() == "original" for path in input_files)


def test_report_in_model_directory_can_be_rewritten(cli, input_files):
    Path("model/report.html").touch()
    assert "would overwrite" not in cli("diagnose", "model", "--html", "model/report.html").stderr


@pytest.mark.parametrize("path", ["directory.png", "absent/figure.png", "/proc/figure.png"])
def test_unwritable_figure_is_rejected_before_any_work(cli, monkeypatch, path):
    Path("directory.png").mkdir()
    monkeypatch.setattr(iso, "simulate", pytest.fail)
    result = cli("simulate", "--depth", "2", "--plot", path)
    assert result.status == 2
    assert result.stdout == ""
    assert f"cannot write {path}" in result.stderr
