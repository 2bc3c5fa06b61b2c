"""PyTorch models and reference computations that several benchmarks use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

CNN_DEPTH = 8
CNN_CHANNELS = 16


def build_tanh_mlp(depth: int, width: int) -> nn.Sequential:
    """Return `depth` linear layers of size `width`, each followed by tanh."""
    model = nn.Sequential()
    for _ in range(depth):
        model.extend([nn.Linear(width, width), nn.Tanh()])
    return model


def build_tanh_cnn(channels: int = CNN_CHANNELS) -> nn.Sequential:
    """Return `CNN_DEPTH` padded 3 x 3 convolutions of `channels`, each followed by tanh."""
    model = nn.Sequential()
    for _ in range(CNN_DEPTH):
        model.extend([nn.Conv2d(channels, channels, 3, padding=1), nn.Tanh()])
    return model


def create_blocking_call[T](function: Callable[..., T], *arguments, **options) -> Callable[[], T]:
    """Return a call of `function` with `arguments` and `options` that then synchronizes the GPU."""

    def call_and_synchronize() -> T:
        result = function(*arguments, **options)
        torch.cuda.synchronize()
        return result

    return call_and_synchronize


def create_training_step(model: nn.Module, token_ids: Tensor) -> Callable[[], None]:
    """Return a function that runs one fused AdamW step of the language `model` on `token_ids`.

    The step frees its gradients, so the peak memory of a later call includes the gradients and
    excludes the weights and the optimizer's state.
    """
    optimizer = torch.optim.AdamW(model.parameters(), 1e-9, fused=True)

    def run_step() -> None:
        model(token_ids, labels=token_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


@torch.no_grad()
def compute_svd_with_jacrev(model: nn.Module, x: Tensor) -> Tensor:
    """Return the singular values of the Jacobian of `model` at `x`, in descending order."""
    return torch.linalg.svdvals(torch.func.jacrev(model)(x).reshape(-1, x.numel()))


def compute_orthogonality_error(matrix: Tensor) -> float:
    """Return the largest entry of |Q^T Q - I|, where Q is `matrix`."""
    identity = torch.eye(matrix.shape[1], device=matrix.device)
    return float((matrix.T @ matrix - identity).abs().max())


def compute_cross_entropy(output: Any, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of `output` against `labels`.

    `output` is a tensor of logits or has `.logits`.
    """
    logits = getattr(output, "logits", output)
    return nn.functional.cross_entropy(logits.flatten(end_dim=-2), labels.flatten())
