"""Models that are wrapped by FSDP2, DDP or `torch.compile`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import isometry as iso
import isometry.torch as isot
from isometry.torch.parallel.ranks import RankGroup

WORKER_TIMEOUT_SECONDS = 150
WORKER_SCRIPT = Path(__file__).with_name("distributed_worker.py")


def test_distributed_checks_pass_on_two_ranks(tmp_path):
    worker = subprocess.Popen(
        [sys.executable, WORKER_SCRIPT, tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    )
    try:
        output, _ = worker.communicate(timeout=WORKER_TIMEOUT_SECONDS)
    finally:
        if worker.poll() is None:
            os.killpg(worker.pid, signal.SIGKILL)  # the worker and its two ranks
    assert worker.returncode == 0, output
    assert output.count("passed check_") == 2 * WORKER_SCRIPT.read_text().count("def check_")


@pytest.mark.parametrize(
    ("backend_config", "model_device", "expected"),
    [
        ("cuda:nccl", "cuda:3", "cuda:3"),
        ("cuda:nccl", "cpu", "cuda:0"),
        ("cpu:gloo,cuda:nccl", "cuda:3", "cpu"),
    ],
)
def test_message_device_matches_backend(monkeypatch, backend_config, model_device, expected):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: backend_config)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    device = RankGroup((object(),)).select_message_device([torch.device(model_device)])
    assert device == torch.device(expected)


def build_model():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def test_zero3_parameters_are_refused():
    model = build_model()
    for index, parameter in enumerate(model.parameters()):
        parameter.ds_id = index
        parameter.data = torch.empty(0)
    with pytest.raises(iso.UnsupportedModel, match="ZeRO-3"):
        isot.init_(model, torch.randn(16, 8))


def test_compiled_model_keeps_layer_paths():
    model, x = torch.compile(build_model(), backend="eager"), torch.randn(16, 8)
    report = isot.init_(model, x, seed=0, only=["0"])
    assert [layer.name for layer in report.layers] == ["0", "2"]
    assert "signal/0" in isot.monitor(model, x)()


def test_compiled_model_is_not_recompiled():
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    model, x = build_model(), torch.randn(16, 8)
    compiled_model = torch.compile(model, backend=record_graph)
    compiled_model(x)
    isot.init_(compiled_model, x, seed=0, only=["0"])
    isot.monitor(compiled_model, x)()
    assert torch.equal(compiled_model(x), model(x))
    assert len(graphs) == 1
