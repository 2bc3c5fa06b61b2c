import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from isometry.graph.adapter import ExecutionMode, TraceMemoryError
from isometry.graph.replay import Replay
from isometry.torch.adapter import TorchAdapter

from support.tracing import FunctionModule, sample_input, trace_model


class LargestResultMode(TorchDispatchMode):
    """A mode that records the size in bytes of the largest storage that an operator returns."""

    max_bytes = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if torch.is_tensor(result):
            self.max_bytes = max(self.max_bytes, result.untyped_storage().nbytes())
        return result


KERNEL = torch.ones(4, 4, 3)
# Each maps a (1, 4, 64) input to a result that is at least 8 times as large.
EXPANDING_FUNCTIONS = {
    "product": lambda x: x.mT @ x,
    "broadcast": lambda x: x[..., None] + x[..., None, :],
    "convolution": lambda x: functional.conv1d(x, KERNEL, padding=500, stride=2),
    "transposed convolution": lambda x: functional.conv_transpose1d(x, KERNEL, stride=9),
    "repeat": lambda x: x.repeat(3, 1, 4),
    "concatenation": lambda x: torch.cat([x] * 9),
    "upsampling": lambda x: functional.interpolate(x, scale_factor=9),
    "factory": lambda x: x.new_zeros(9, 4, 64),
}


@pytest.mark.parametrize("function", EXPANDING_FUNCTIONS.values(), ids=EXPANDING_FUNCTIONS)
def test_a_result_over_the_limit_is_never_allocated(function):
    x = sample_input(1, 4, 64)
    with (
        TorchAdapter(function, x, ExecutionMode.CURRENT) as adapter,
        LargestResultMode() as mode,
        pytest.raises(TraceMemoryError) as error,
    ):
        adapter.trace(max_bytes=4 * x.nbytes)
    assert mode.max_bytes <= x.nbytes
    assert error.value.required_bytes == function(x).nbytes


def test_a_deep_model_is_traced_within_a_few_activations():
    model = nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(8, 8), nn.Tanh())))
    x = sample_input(64, 8)
    with TorchAdapter(model, x, ExecutionMode.CURRENT) as adapter:
        assert len(adapter.trace(max_bytes=4 * x.nbytes).parameters) == 40


def test_a_graph_retains_no_activation():
    storages = []

    def apply_layers(module, x):
        hidden = (x * module.weight).tanh()
        storages.append(weakref.ref(hidden.untyped_storage()))
        return hidden

    graph = trace_model(FunctionModule(apply_layers, weight=torch.ones(3)), sample_input(2, 3))
    assert graph.nodes and storages[0]() is None


def differentiate_with_autograd(x):
    x = x.requires_grad_()
    return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]


def test_a_model_may_run_its_own_backward_pass():
    x = sample_input(2, 3)
    graph = trace_model(differentiate_with_autograd, x)
    torch.testing.assert_close(Replay(graph).evaluate(graph.outputs)[0], x.cos())


def test_a_large_buffer_is_read_in_place():
    model = FunctionModule(lambda module, x: x * module.table[0, :3])
    model.register_buffer("table", torch.ones(512, 512))
    table = trace_model(model, sample_input(2, 3)).outputs[0].inputs[1]
    assert table.call((), None).data_ptr() == model.table.data_ptr()


def test_a_write_to_a_large_buffer_is_undone():
    model = FunctionModule(lambda module, x: x * module.table.add_(1)[0, :3])
    model.register_buffer("table", torch.ones(512, 512))
    trace_model(model, sample_input(2, 3))
    assert (model.table == 1).all()


def test_a_write_to_a_large_mask_input_is_undone():
    mask = torch.ones(512, 512)
    trace_model(lambda x, mask: x * mask.zero_()[0, :3] + x, (sample_input(2, 3), mask))
    assert (mask == 1).all()
