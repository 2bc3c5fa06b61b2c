"""The two tasks of the sweeps: MNIST-1D classification and next-character prediction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

from benchmarks.datasets import Examples, load_mnist1d, read_python_docs

ALPHABET = [chr(code) for code in range(ord(" "), ord("~") + 1)]  # printable ASCII
CONTEXT_LENGTH = 32  # in characters: several words, and fast on one core
HELD_OUT_WINDOW_COUNT = 256  # 8,192 characters, whose evaluation costs about five training steps


@dataclass(frozen=True, kw_only=True)
class Task:
    """A data set and a step count. `load_splits` returns training and held-out examples."""

    load_splits: Callable[[], tuple[Examples, Examples]]
    batch_size: int
    step_count: int

    def sample_batch(self, generator: torch.Generator) -> Examples:
        (inputs, labels), _ = self.load_splits()
        indices = torch.randint(len(inputs), (self.batch_size,), generator=generator)
        return inputs[indices], labels[indices]

    def compute_prior_loss(self) -> float:
        """Return the held-out loss of predicting the training labels' frequencies for any input."""
        (_, train_labels), (_, held_out_labels) = self.load_splits()
        # Add-one smoothing gives a finite loss to a label that the training split lacks.
        counts = 1 + train_labels.flatten().bincount(minlength=int(held_out_labels.max()) + 1)
        return float(-(counts / counts.sum()).log()[held_out_labels].mean())


def load_digit_splits() -> tuple[Examples, Examples]:
    splits = load_mnist1d()
    return splits.train, splits.validation


@cache
def load_text_splits() -> tuple[Examples, Examples]:
    """Return Python's tutorial in disjoint windows, labeled with each next character."""
    token_ids = {character: index for index, character in enumerate(ALPHABET)}
    text = read_python_docs("tutorial")
    tokens = torch.tensor([token_ids[character] for character in text if character in token_ids])
    windows = tokens.unfold(0, size=CONTEXT_LENGTH + 1, step=CONTEXT_LENGTH + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    held_out = windows[:HELD_OUT_WINDOW_COUNT]
    train = windows[HELD_OUT_WINDOW_COUNT:]
    return (train[:, :-1], train[:, 1:]), (held_out[:, :-1], held_out[:, 1:])


DIGIT_TASK = Task(load_splits=load_digit_splits, batch_size=64, step_count=400)
# After 200 steps the reference model only matches a bigram, which would hide faults in its blocks.
TEXT_TASK = Task(load_splits=load_text_splits, batch_size=16, step_count=1000)
