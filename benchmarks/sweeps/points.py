"""The `SweepPoint` record: one model at one value of the swept parameter."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.sweeps.tasks import Task


@dataclass(frozen=True)
class SweepPoint:
    """One model of a sweep. `sweep` and `setting` together are its key in losses.json.

    Attributes:
        task: The data and training budget.
        sweep: The name of the sweep.
        setting: The swept parameter and its value, such as "depth 12".
        builder: Returns the untrained model. It is called with gradients disabled.
        input_scale: A factor on the inputs. It belongs to the data, so the model does not apply it.
    """

    task: Task
    sweep: str
    setting: str
    builder: Callable[[], nn.Module]
    input_scale: float | None = None

    def build_model(self, seed: int = 0) -> tuple[nn.Module, Tensor]:
        """Return the untrained model in training mode, and one batch of the task's inputs.

        PyTorch's global generator is reseeded with `seed`.
        """
        x, _ = self.task.sample_batch(torch.Generator().manual_seed(seed))
        torch.manual_seed(seed)
        with torch.no_grad():  # the builders modify weights in place
            return self.builder().train(), self.scale_input(x)

    def scale_input(self, x: Tensor) -> Tensor:
        return x if self.input_scale is None else self.input_scale * x


def create_sweep(
    task: Task,
    name: str,
    parameter_name: str,
    values: Iterable[float],
    build_model: Callable[..., nn.Module],
) -> list[SweepPoint]:
    """Return one point for each of `values`, whose model is `build_model(value)`.

    The points belong to the sweep `name` on `task`, and are labeled with `parameter_name` and the
    value.
    """
    return [
        SweepPoint(task, name, f"{parameter_name} {value:g}", partial(build_model, value))
        for value in values
    ]
