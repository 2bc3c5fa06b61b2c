"""Devices other than the default CPU, without a GPU. test_cuda.py uses a real one."""

import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn

import isometry as iso
import isometry.torch as isot


def test_checks_pass_on_emulated_device():
    script = Path(__file__).with_name("emulated_device_worker.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, script]
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    assert "all checks passed" in process.stdout


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_default_device_does_not_affect_results(is_recurrent):
    model = nn.GRU(8, 8, batch_first=True) if is_recurrent else nn.TransformerEncoderLayer(8, 2, 16)
    x = torch.randn(2, 5, 8)

    def compute_results():
        return {
            "init_": isot.init_(model, x, seed=0).log_mean,
            "monitor": isot.monitor(model, x)()["jacobian/log_mean"],
            "simulate": iso.simulate(iso.mlp(3), 8, seed=0, device="cpu").log_mean,
            "measure": isot.measure(model, x).spread,
            "gain": isot.gain(torch.tanh),
        }

    expected = compute_results()
    with torch.device("meta"):
        assert compute_results() == approx(expected)


def test_stored_trials_accept_device_object_or_name(tmp_path):
    first, second = (
        iso.simulate(iso.mlp(30, "relu"), 16, seed=0, device=device, output=tmp_path)
        for device in (torch.device("cpu"), "cpu")
    )
    np.testing.assert_array_equal(first.trials, second.trials)


@pytest.mark.parametrize("library", [torch, jnp])
def test_product_spectrum_accepts_bfloat16(library):
    matrix = library.asarray([[2.0, 0.0], [0.0, 0.5]], dtype=library.bfloat16)
    assert iso.product_spectrum([matrix] * 3).singular_values.values == approx([1 / 8, 8])
