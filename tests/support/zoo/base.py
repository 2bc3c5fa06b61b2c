"""The `ZooModel` record, and the sizes that the zoo's models and batches share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

type Batch = Tensor | tuple[Any, ...] | dict[str, Any]
type ModelAndBatch = tuple[nn.Module, Batch]
type Builder = Callable[[], ModelAndBatch]
type BuildersByFamily = dict[str, dict[str, Builder]]  # family -> model name -> builder

BATCH_SIZE = 8
IMAGE_BATCH_SIZE = 4
SEQUENCE_LENGTH = 24
IMAGE_SIZE = 64
CLASS_COUNT = 100

WIDTH = 64
LAYER_COUNT = 4
HEAD_COUNT = 4
HEAD_SIZE = WIDTH // HEAD_COUNT


@dataclass(frozen=True, kw_only=True)
class ZooModel:
    """A named architecture with its library's default initialization.

    Attributes:
        name: The key in `ZOO_MODELS`.
        family: The group under which results are reported, such as "decoder".
        is_held_out: Whether the model is reserved for evaluation. Tune no threshold on it.
        builder: Returns the model and a batch, using PyTorch's global generator.
    """

    name: str
    family: str
    is_held_out: bool
    builder: Builder = field(repr=False)

    def build_model(self, seed: int = 0) -> ModelAndBatch:
        """Return a new model in training mode and a batch, both sampled from `seed`.

        The state of PyTorch's global generator is restored afterwards.
        """
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return self.builder()


def call_model(model: nn.Module, x: Batch) -> Any:
    """Call `model` on `x`: a tensor, a tuple of positional arguments or a dict of keywords."""
    if isinstance(x, dict):
        return model(**x)
    if isinstance(x, tuple):
        return model(*x)
    return model(x)
