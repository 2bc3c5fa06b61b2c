"""A custom `autograd.Function` is replayed with its own backward pass, any number of times."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from torch import nn

import isometry.torch as isot
from isometry.graph.adapter import ExecutionMode
from isometry.torch.adapter import TorchAdapter

from support.torch_reference import (
    build_mlp,
    compute_autograd_singular_values,
    measure_singular_values,
)


def overwrite_tensor(tensor, values):
    """Write `values` to `tensor` as a fused kernel does, bypassing autograd and the dispatcher."""
    tensor.detach().numpy()[...] = values.detach().numpy()
    return tensor


def compute_gradients(a, b, gradient):
    """Backpropagate the output `gradient` of silu(a) * b to `a` and `b`."""
    sigmoid = a.sigmoid()
    return gradient * b * sigmoid * (1 + a * (1 - sigmoid)), gradient * a * sigmoid


class OverwritesSavedTensors(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return nn.functional.silu(a) * b

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return tuple(map(overwrite_tensor, (a, b), compute_gradients(a, b, gradient), strict=True))


class OverwritesAttributes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.inputs = [a, b]
        return nn.functional.silu(a) * b

    @staticmethod
    def backward(ctx, gradient):
        b, a = ctx.inputs.pop(), ctx.inputs.pop()
        return tuple(map(overwrite_tensor, (a, b), compute_gradients(a, b, gradient), strict=True))


class OverwritesNestedState(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.state = SimpleNamespace(a=a, get_b=lambda: b)
        return nn.functional.silu(a) * b

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.state.a, ctx.state.get_b()
        return tuple(map(overwrite_tensor, (a, b), compute_gradients(a, b, gradient), strict=True))


class MarksInputDirty(OverwritesSavedTensors):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a.clone(), b)
        ctx.mark_dirty(a)
        return a.mul_(a.sigmoid() * b)


class OverwritesGradient(OverwritesSavedTensors):
    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous()
        a_gradient, b_gradient = compute_gradients(*ctx.saved_tensors, gradient)
        return overwrite_tensor(gradient, a_gradient), b_gradient


class OverwritesInput(OverwritesSavedTensors):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a.clone(), b)
        return overwrite_tensor(a, nn.functional.silu(a) * b).clone()


class GatedBlock(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.gate = gate
        self.gate_layer = nn.Linear(12, 12)
        self.value_layer = nn.Linear(12, 12)

    def forward(self, x):
        return x + self.gate(self.gate_layer(x), self.value_layer(x))


def create_case(gate):
    torch.manual_seed(0)
    return nn.Sequential(*(GatedBlock(gate) for _ in range(3))), 2 * torch.randn(8, 12)


def apply_swiglu(a, b):
    return nn.functional.silu(a) * b


FUNCTIONS = [
    OverwritesSavedTensors,
    OverwritesAttributes,
    OverwritesNestedState,
    OverwritesGradient,
    OverwritesInput,
    MarksInputDirty,
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_measure_gives_the_singular_values_of_autograd(function):
    reference_model, x = create_case(apply_swiglu)
    expected = torch.linalg.svdvals(torch.func.jacrev(reference_model)(x[0])).flip(0)
    spectrum = isot.measure(create_case(function.apply)[0], x[:1])
    assert spectrum.singular_values.values == approx(expected.detach().numpy(), rel=1e-4)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_diagnose_gives_the_mean_of_autograd(function):
    reference_model, x = create_case(apply_swiglu)
    jacobians = torch.vmap(torch.func.jacrev(reference_model))(x).detach()
    expected = jacobians.square().sum(-1).mean().log().item()
    assert isot.diagnose(create_case(function.apply)[0], x).log_mean == approx(expected, abs=0.2)


def create_fused_linear_model(dtype):
    """Return 6 fused linear layers, and the count of live weight copies in each backward pass."""
    weight_storages = weakref.WeakSet()
    live_counts = []

    class FusedLinear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            weight_storages.add(weight.untyped_storage())
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            live_counts.append(len(weight_storages - parameter_storages))
            x, weight = ctx.saved_tensors
            gradients = gradient @ weight.T, x.T @ gradient
            weight.data.zero_()
            return gradients

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False, dtype=dtype) for _ in range(6)))
    parameter_storages = {layer.weight.untyped_storage() for layer in model}
    for layer in model:
        layer.forward = lambda x, layer=layer: FusedLinear.apply(x, layer.weight.T)
    return model, live_counts


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_copies_of_weights_are_not_saved(dtype):
    model, live_counts = create_fused_linear_model(dtype)
    isot.diagnose(model, torch.randn(4, 8, dtype=dtype))
    assert max(live_counts) <= 1


def test_backward_may_overwrite_a_saved_weight():
    model, _ = create_fused_linear_model(torch.float32)
    jacobian = torch.linalg.multi_dot([layer.weight.detach().double().T for layer in model])
    expected = torch.linalg.svdvals(jacobian).flip(0).numpy()
    actual = measure_singular_values(model, torch.randn(1, 8))
    assert actual == approx(expected, abs=1e-5 * expected[-1])


def test_recomputed_dropout_uses_mask_of_forward_pass():
    class RecomputedDropout(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.state = torch.get_rng_state()
            return nn.functional.dropout(x, 0.5)

        @staticmethod
        def backward(ctx, gradient):
            torch.set_rng_state(ctx.state)
            return nn.functional.dropout(gradient, 0.5)

    def apply_dropout_mask_twice(x):
        """Apply dropout to `x`, then mask the output again by its nonzero entries.

        Only a backward pass with the forward pass's mask reaches the units that are nonzero.
        """
        y = RecomputedDropout.apply(x)
        return y * (y != 0)

    x, state = torch.ones(1, 64), torch.get_rng_state()
    values = isot.measure(apply_dropout_mask_twice, x).singular_values.values
    assert 24 <= (values > 1).sum() <= 40  # a fresh mask would leave about 16
    assert torch.equal(torch.get_rng_state(), state)


class NumpyCube(torch.autograd.Function):
    """x^3 computed in NumPy, so with no forward mode, vmap rule or second derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach().numpy()
        return torch.from_numpy(ctx.x**3)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return torch.from_numpy(3 * ctx.x**2 * gradient.numpy())


def measure_cube_model(compute_cube, **options):
    torch.manual_seed(0)
    first, second, x = nn.Linear(64, 64), nn.Linear(64, 64), torch.randn(1, 64)
    return isot.measure(lambda x: second(compute_cube(first(x))), x, **options)


def test_numpy_function_has_exact_singular_values():
    expected = measure_cube_model(lambda x: x**3).singular_values.values
    assert measure_cube_model(NumpyCube.apply).singular_values.values == approx(expected, rel=1e-6)


def test_numpy_function_supports_lanczos():
    estimate = measure_cube_model(NumpyCube.apply, method="lanczos")
    assert estimate.largest == approx(measure_cube_model(lambda x: x**3).largest, rel=1e-3)


class GradientReversal(torch.autograd.Function):
    """The identity, for float32 only, with a backward pass that is not its derivative."""

    @staticmethod
    def forward(ctx, x, factor):
        if x.dtype != torch.float32:
            raise TypeError("only float32")
        ctx.factor = factor
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


reverse_gradient = GradientReversal.apply  # bound before any trace begins


def test_backward_that_is_not_the_derivative_matches_autograd():
    matrix, x = torch.randn(8, 8), torch.randn(1, 8)

    def add_reversed_branch(x):
        return x + reverse_gradient(x, 3.0) @ matrix

    expected = compute_autograd_singular_values(add_reversed_branch, x)
    actual = measure_singular_values(add_reversed_branch, x)
    assert actual == approx(expected, abs=1e-5 * expected[-1])


def test_forward_can_be_replaced_during_trace():
    """PyTorch replaces `forward` when an activation checkpoint first imports the compiler."""
    function_classes = []

    def apply_new_function(x):
        class DoubledReversal(GradientReversal):
            pass

        base_forward = DoubledReversal.forward
        DoubledReversal.forward = staticmethod(
            lambda ctx, x, factor: base_forward(ctx, x, 2 * factor)
        )
        function_classes.append(DoubledReversal)
        return DoubledReversal.apply(x, 3.0)

    x = torch.randn(1, 4)
    assert measure_singular_values(apply_new_function, x) == approx(6)
    after_trace = compute_autograd_singular_values(lambda x: function_classes[0].apply(x, 1.0), x)
    assert after_trace == approx(2)


def create_tanh_function(failing_pass):
    """Return a tanh whose `failing_pass` raises for float64, and the list of those failures."""
    failures = []

    def validate_dtype(tensor, current_pass):
        if current_pass == failing_pass and tensor.dtype == torch.float64:
            failures.append(current_pass)
            raise KeyError(tensor.dtype)  # as a lookup in a table of kernels does

    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            validate_dtype(x, "forward")
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(ctx, gradient):
            validate_dtype(gradient, "backward")
            return gradient / ctx.saved_tensors[0].cosh() ** 2

    return Tanh.apply, failures


def measure_ill_conditioned_model(apply_tanh):
    """Return the spectrum of a model that ends in `apply_tanh`, which float32 cannot resolve."""
    torch.manual_seed(0)
    model, x = build_mlp(12), torch.randn(1, 16)
    return isot.measure(lambda x: apply_tanh(model(x)), x)


@pytest.mark.parametrize("failing_pass", ["forward", "backward"])
class TestFunctionWithoutFloat64:
    def test_falls_back_to_model_precision(self, failing_pass):
        apply_tanh, _ = create_tanh_function(failing_pass)
        actual = measure_ill_conditioned_model(apply_tanh)
        expected = measure_ill_conditioned_model(torch.tanh)
        assert actual.log_mean == approx(expected.log_mean, abs=1e-4)
        assert actual.error > expected.error

    def test_float64_is_tried_once(self, failing_pass):
        apply_tanh, failures = create_tanh_function(failing_pass)
        x = torch.randn(1, 4)
        with TorchAdapter(apply_tanh, x, ExecutionMode.EVALUATION) as adapter:
            (node,) = adapter.trace().outputs
            for _ in range(3):
                node.call([x.double().requires_grad_()], "float64").sum().backward()
        assert failures == [failing_pass]
        assert adapter.backend.used_lower_precision


def test_forward_only_replay_keeps_float64_without_float64_backward():
    """Central differences require float64, and run no backward pass."""
    x = torch.randn(1, 4)
    with TorchAdapter(create_tanh_function("backward")[0], x, ExecutionMode.EVALUATION) as adapter:
        (node,) = adapter.trace().outputs
        assert torch.equal(node.call([x.double()], "float64"), x.double().tanh())


class ScaleAndIncrement(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale.clone()
        scale.add_(1)
        return x * ctx.scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale, None


class IncrementingLayer(nn.Module):
    """Multiplies by 1 and then by 2, since each application increments `scale`."""

    def __init__(self, wrap_scale):
        super().__init__()
        self.scale = wrap_scale(torch.ones(4))

    def forward(self, x):
        return ScaleAndIncrement.apply(ScaleAndIncrement.apply(x, self.scale), self.scale)


@pytest.mark.parametrize("wrap_scale", [torch.as_tensor, nn.Buffer], ids=["attribute", "buffer"])
class TestFunctionThatUpdatesState:
    def test_each_call_is_replayed_with_its_call_time_state(self, wrap_scale):
        spectrum = isot.measure(IncrementingLayer(wrap_scale), torch.ones(3, 4))
        assert spectrum.singular_values.values == approx(2)

    def test_the_state_is_restored(self, wrap_scale):
        model = IncrementingLayer(wrap_scale)
        isot.measure(model, torch.ones(3, 4))
        assert torch.equal(model.scale, torch.ones(4))


def test_keyword_argument_of_apply_reaches_forward():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, offset=0, factor=1):
            ctx.factor = factor
            return x * factor + offset

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.factor, None, None

    def apply_scale(x):
        return Scale.apply(x, 1, factor=2)

    assert measure_singular_values(apply_scale, torch.randn(1, 4)) == approx([2] * 4)
