"""Diagnose a 60-layer MLP that cannot learn XOR, reinitialize it, and train it again.

python examples/rescue.py
"""

import torch
from torch import Tensor, nn

import isometry.torch as isot

DEPTH = 60
WIDTH = 32
FEATURE_COUNT = 8
STEP_COUNT = 80


def build_model() -> nn.Module:
    """Return a GELU MLP with PyTorch's default initialization."""
    model = nn.Sequential()
    for index in range(DEPTH):
        model.extend([nn.Linear(WIDTH if index else FEATURE_COUNT, WIDTH), nn.GELU()])
    return model.append(nn.Linear(WIDTH, 2))


def train_model(model: nn.Module, x: Tensor, labels: Tensor) -> float:
    """Train `model` on `x` and `labels` with Adam, and return its final training accuracy."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    return float((model(x).argmax(1) == labels).float().mean())


torch.manual_seed(0)
x = torch.randn(256, FEATURE_COUNT)
labels = (x[:, 0] * x[:, 1] > 0).long()
model = build_model()

print(isot.diagnose(model, x))
print(f"accuracy: {train_model(model, x, labels):.0%}\n")

print(isot.init_(model, x, seed=0))
print(f"accuracy: {train_model(model, x, labels):.0%}")
