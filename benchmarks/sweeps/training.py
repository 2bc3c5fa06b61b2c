"""Trains a sweep point with Adam, and stores each finished run's loss in losses.json."""

import json
import math
import os
from pathlib import Path

import torch

from benchmarks.models import compute_cross_entropy
from benchmarks.sweeps.points import SweepPoint

RESULTS_PATH = Path(__file__).with_name("losses.json")
WARMUP_FRACTION = 0.1  # of the steps, during which the learning rate rises linearly


def train_model(point: SweepPoint, learning_rate: float, seed: int = 0) -> float:
    """Train `point`, and return its held-out loss in evaluation mode, or inf if it diverged.

    Adam warms up to `learning_rate`, and `seed` determines the weights and the batches.
    """
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # denormal gradients would make the steps many times slower
    task = point.task
    model, _ = point.build_model(seed)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / (WARMUP_FRACTION * task.step_count))
    )
    generator = torch.Generator().manual_seed(seed)
    for _ in range(task.step_count):
        inputs, labels = task.sample_batch(generator)
        optimizer.zero_grad()
        compute_cross_entropy(model(point.scale_input(inputs)), labels).backward()
        optimizer.step()
        scheduler.step()
    _, (inputs, labels) = task.load_splits()
    model.eval()
    with torch.no_grad():
        loss = float(compute_cross_entropy(model(point.scale_input(inputs)), labels))
    return math.inf if math.isnan(loss) else loss


def read_losses() -> dict[str, float]:
    return json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}


def save_loss(key: str, loss: float) -> None:
    """Add `loss` to the results file under `key`, replacing the file atomically."""
    temporary_path = RESULTS_PATH.with_suffix(f".{os.getpid()}.tmp")
    temporary_path.write_text(json.dumps(read_losses() | {key: loss}, indent=0))
    temporary_path.replace(RESULTS_PATH)


def get_held_out_loss(point: SweepPoint, learning_rate: float) -> float:
    """Return the stored loss of `point` at `learning_rate`, after training it if there is none."""
    key = f"{point.sweep} | {point.setting} | rate {learning_rate:g}"
    if key not in read_losses():
        save_loss(key, train_model(point, learning_rate))
    return read_losses()[key]
