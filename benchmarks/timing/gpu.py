"""Timing cases on a CUDA device, against direct PyTorch implementations on the same device."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import isometry as iso
import isometry.torch as isot
from benchmarks.models import (
    build_tanh_mlp,
    compute_orthogonality_error,
    compute_svd_with_jacrev,
    create_blocking_call,
    create_training_step,
)
from benchmarks.scale.cases import CASES
from benchmarks.timing.case import TimingCase, get_reported_error


def simulate_with_torch(network: iso.Network, width: int) -> Tensor:
    """Return the singular values of one sample of `network`, an orthogonal tanh MLP, at `width`."""
    options = {"device": "cuda", "dtype": torch.float64}
    signal = torch.randn(width, **options) * network.input_variance**0.5
    jacobian = torch.eye(width, **options)
    for _ in range(network.depth):
        weights = nn.init.orthogonal_(torch.empty(width, width, **options), network.sigma_w)
        signal = torch.tanh(weights @ signal + network.sigma_b * torch.randn(width, **options))
        jacobian = ((1 - signal * signal)[:, None] * weights) @ jacobian
    return torch.linalg.svdvals(jacobian)


def list_cases() -> Iterator[TimingCase]:
    network = iso.critical("tanh", 16)
    yield TimingCase(
        "simulate, critical tanh, depth 16, width 4,096",
        create_blocking_call(iso.simulate, network, 4096, seed=0, device="cuda"),
        "QR, products and an SVD",
        create_blocking_call(simulate_with_torch, network, 4096),
        get_reported_error,
    )

    tensor = torch.empty(4096, 4096, device="cuda")
    yield TimingCase(
        "orthogonal_, 4,096 x 4,096",
        create_blocking_call(isot.orthogonal_, tensor),
        "PyTorch",
        create_blocking_call(nn.init.orthogonal_, tensor.clone()),
        lambda matrix, _: compute_orthogonality_error(matrix),
    )

    model = build_tanh_mlp(20, 2048).cuda()
    x = torch.randn(1, 2048, device="cuda")
    isot.init_(model, x, seed=0, spread=1.0)
    yield TimingCase(
        "measure, tanh 20 x 2,048",
        create_blocking_call(isot.measure, model, x),
        "jacrev",
        create_blocking_call(compute_svd_with_jacrev, model, x),
        lambda spectrum, expected: abs(spectrum.largest / float(expected[0]) - 1),
    )

    model, x = CASES["gpt2-124M-1x1024"]._replace(batch_size=8).build("cuda")
    run_step = create_blocking_call(create_training_step(model, x))
    functions = {
        "diagnose": partial(isot.diagnose, model, x),
        "monitor": partial(isot.monitor(model, every=1), 0, x),
        "init_": partial(isot.init_, model, x, seed=0),
    }
    for name, function in functions.items():
        yield TimingCase(
            f"{name}, GPT-2 (124M), 8 x 1,024",
            create_blocking_call(function),
            "a training step",
            run_step,
        )
