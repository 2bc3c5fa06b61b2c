"""Initializes, trains and evaluates a job's model, with AdamW, a warm-up and a linear decay."""

import math
from typing import Any

import torch
from torch import Tensor, nn

import isometry.torch as isot
from benchmarks.jobs.catalog import Job
from benchmarks.jobs.tasks import LabeledBatch, Split
from benchmarks.models import compute_cross_entropy

DEFAULT_METHOD = "default"
INIT_METHOD = "init_"
WARMUP_FRACTION = 0.1
MAX_GRADIENT_NORM = 1.0
EVALUATION_BATCH_COUNTS = {Split.VALIDATION: 8, Split.TEST: 16}
EVALUATION_BATCH_FACTOR = 4  # on the training batch size


def compute_loss(model: nn.Module, batch: LabeledBatch) -> Tensor:
    inputs, labels = batch
    return compute_cross_entropy(model(**inputs), labels)


def build_initialized_model(job: Job, method: str, seed: int) -> tuple[nn.Module, Any]:
    """Return the model of `job` initialized by `method`, and the report of `init_` or None.

    `seed` determines the weights, and the training batch on which `init_` calibrates.
    """
    torch.manual_seed(seed)
    model = job.build_model(job.width).train()
    if method == INIT_METHOD:
        generator = torch.Generator().manual_seed(seed)
        inputs, _ = job.sample_batch(Split.TRAIN, job.batch_size, generator)
        return model, isot.init_(model, inputs, seed)
    if method != DEFAULT_METHOD:
        with torch.no_grad():
            job.baselines[method](model)
    return model, None


def train_model(
    job: Job, model: nn.Module, step_count: int, learning_rate: float, seed: int
) -> None:
    """Train `model` for `step_count` steps, with a schedule that peaks at `learning_rate`.

    `job` supplies the batches, which are sampled with `seed`.
    """
    torch.set_flush_denormal(True)  # denormal gradients would make the steps many times slower
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.99), fused=True)
    warmup_steps = WARMUP_FRACTION * step_count

    def compute_rate_factor(step: int) -> float:
        return min((step + 1) / warmup_steps, (step_count - step) / (step_count - warmup_steps))

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_rate_factor)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss(model, job.sample_batch(Split.TRAIN, job.batch_size, generator)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM, foreach=True)
        optimizer.step()
        scheduler.step()


@torch.no_grad()
def evaluate_loss(job: Job, model: nn.Module, split: Split) -> float:
    """Return the loss of `model` on a fixed sample of `split`, or inf if the run diverged.

    `job` supplies the batches.
    """
    model.eval()
    generator = torch.Generator().manual_seed(0)
    batch_size = EVALUATION_BATCH_FACTOR * job.batch_size
    losses = [
        compute_loss(model, job.sample_batch(split, batch_size, generator))
        for _ in range(EVALUATION_BATCH_COUNTS[split])
    ]
    loss = float(torch.stack(losses).mean())
    return math.inf if math.isnan(loss) else round(loss, 4)
