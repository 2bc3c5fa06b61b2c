"""`init_` either commits completely or leaves the model bit-identical."""

import signal
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import isometry as iso
import isometry.torch as isot
from isometry.initialization.transaction import ParameterTransaction
from isometry.torch.staging_area import TorchStagingArea

from support.fault_injection import (
    AllocationInjector,
    StepInjector,
    limit_cache,
    raise_memory_error,
    send_interrupt,
)

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
SAMPLE_SIZE = 6


class ClampedLinear(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.4, 0.4)
        return super().forward(x)


def build_tied_model():
    model = nn.Sequential(ClampedLinear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4))
    model[3].weight = nn.Parameter(model[0].weight.detach().t())
    model[1].running_mean += 1
    return model


def build_lazy_model():
    spectral_layer = nn.utils.spectral_norm(nn.Linear(4, 4))
    return nn.Sequential(ClampedLinear(4, 4), nn.ReLU(), spectral_layer, nn.LazyLinear(2))


METHODS = {build_tied_model: "auto", build_lazy_model: "shaped"}


def create_model(build_model):
    torch.manual_seed(0)
    return build_model()


def initialize_model(model, build_model, **options):
    return isot.init_(model, X, seed=0, method=METHODS[build_model], force=True, **options)


def get_state(model):
    """Return each module's class, mode and pre-hook count in `model`, and each tensor's state.

    The state of a tensor is its class and its bytes.
    """
    state = {}
    for path, module in model.named_modules():
        state[path] = type(module), module.training, len(module._forward_pre_hooks)
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            if isinstance(value, torch.Tensor):
                state[path, name] = type(value), value.data.numpy().tobytes()
    return state


@cache
def get_committed_state(build_model):
    model = create_model(build_model)
    initialize_model(model, build_model)
    return get_state(model)


def inject_at_step(build_model, injector, **options):
    """Run `init_` with `options` under `injector` on a model from `build_model`.

    Return "unchanged", "committed" or "mixed", and the type of the raised exception, or None.
    """
    committed_state = get_committed_state(build_model)
    model = create_model(build_model)
    initial_state, parameters = get_state(model), list(model.parameters())
    error_type = None
    try:
        injector.run_function(lambda: initialize_model(model, build_model, **options))
    except (KeyboardInterrupt, MemoryError, iso.IsometryError) as error:
        error_type = type(error)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if get_state(model) == initial_state:
        return "unchanged", error_type
    return "committed" if get_state(model) == committed_state else "mixed", error_type


@pytest.fixture(autouse=True)
def default_interrupt_handler():
    """A background process inherits an ignored SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize("build_model", METHODS)
@pytest.mark.parametrize("inject", [send_interrupt, raise_memory_error])
def test_failure_before_commit_leaves_model_unchanged(build_model, inject):
    inject_at_step(build_model, counter := StepInjector())
    for index in np.random.default_rng(0).integers(counter.commit_index, size=SAMPLE_SIZE):
        outcome, _ = inject_at_step(build_model, StepInjector(inject, index))
        assert outcome == "unchanged", index


@pytest.mark.parametrize("dry_run", [False, True])
def test_interrupt_during_commit_or_rollback_is_raised_after_it(dry_run):
    inject_at_step(build_tied_model, counter := StepInjector(), dry_run=dry_run)
    for index in np.linspace(counter.commit_index, counter.step_count - 1, SAMPLE_SIZE, dtype=int):
        injector = StepInjector(send_interrupt, index)
        outcome, error_type = inject_at_step(build_tied_model, injector, dry_run=dry_run)
        assert outcome == ("unchanged" if dry_run else "committed"), index
        assert error_type is KeyboardInterrupt, index


@pytest.mark.parametrize("build_model", METHODS)
def test_failed_allocation_leaves_model_unchanged(build_model):
    committed_state = get_committed_state(build_model)
    model = create_model(build_model)
    with AllocationInjector() as counter:
        initialize_model(model, build_model)
    last_index = counter.allocation_count - 1
    for index in [*np.random.default_rng(0).integers(last_index, size=SAMPLE_SIZE), last_index]:
        model = create_model(build_model)
        expected = get_state(model)
        with (
            suppress(MemoryError, torch.OutOfMemoryError, iso.UnsupportedModel),
            AllocationInjector(index),
        ):
            initialize_model(model, build_model)
            expected = committed_state  # a fallback absorbed the failure
        assert get_state(model) == expected, index


@pytest.fixture
def full_memory():
    """No spare memory, so that every tensor is regenerated. The expected states use the cache."""
    for build_model in METHODS:
        get_committed_state(build_model)
    with limit_cache(0):
        yield


@pytest.mark.parametrize("build_model", METHODS)
def test_regenerating_transaction_is_atomic_under_interrupts(build_model, full_memory):
    outcome, _ = inject_at_step(build_model, counter := StepInjector())
    assert outcome == "committed"
    injector = StepInjector(send_interrupt, counter.commit_index // 2)
    assert inject_at_step(build_model, injector)[0] == "unchanged"
    for index in np.linspace(0, counter.step_count - counter.commit_index - 1, 3, dtype=int):
        injector = StepInjector(send_interrupt, index, from_commit=True)
        assert inject_at_step(build_model, injector) == ("committed", KeyboardInterrupt), index


def fail_allocations(monkeypatch, owner, method_name):
    """Make every allocation inside the method `method_name` of the class `owner` fail."""
    method = getattr(owner, method_name)

    def call_method(*args):
        with AllocationInjector(0):
            return method(*args)

    monkeypatch.setattr(owner, method_name, call_method)


def test_regenerating_commit_survives_failure_of_every_allocation(monkeypatch, full_memory):
    """Each write runs once for each of its allocations, with a failure at that allocation."""
    failure_counts = []

    def add_failing_write(transaction, action):
        def run_with_failures():
            if action.func.__name__ != "_regenerate_for_commit":
                return action()
            staging, [name] = action.func.__self__, action.args
            with AllocationInjector() as counter:
                action()
            expected = staging._cache[name]
            for index in range(counter.allocation_count):
                del staging._cache[name]
                with AllocationInjector(index, failure_count=2):
                    action()
                assert torch.equal(staging._cache[name], expected), (name, index)
            return failure_counts.append(counter.allocation_count)

        add_write(transaction, run_with_failures)

    add_write = ParameterTransaction.add_write
    monkeypatch.setattr(ParameterTransaction, "add_write", add_failing_write)
    assert inject_at_step(build_tied_model, StepInjector()) == ("committed", None)
    assert max(failure_counts) > 10


def test_missing_workspace_is_detected_before_first_write(monkeypatch, full_memory):
    fail_allocations(monkeypatch, TorchStagingArea, "add_writes")
    model = create_model(build_tied_model)
    expected = get_state(model)
    with pytest.raises(MemoryError):
        initialize_model(model, build_tied_model)
    assert get_state(model) == expected


def test_permanent_loss_of_memory_in_commit_is_reported(monkeypatch, full_memory):
    fail_allocations(monkeypatch, ParameterTransaction, "_run_actions")
    with pytest.raises(MemoryError, match="partly initialized"):
        initialize_model(create_model(build_tied_model), build_tied_model)


def test_regenerating_dry_run_leaves_model_unchanged(full_memory):
    assert inject_at_step(build_lazy_model, StepInjector(), dry_run=True)[0] == "unchanged"


@pytest.mark.parametrize("build_model", METHODS)
def test_dry_run_leaves_model_unchanged(build_model):
    assert inject_at_step(build_model, StepInjector(), dry_run=True)[0] == "unchanged"


def test_dry_run_does_not_write_to_parameters():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    loss = model(X).sum()
    isot.init_(model, X, seed=0, dry_run=True)
    loss.backward()  # autograd raises if a saved parameter was written


def test_lazy_model_runs_after_rollback():
    model = create_model(build_lazy_model)
    initialize_model(model, build_lazy_model, dry_run=True)
    assert model(X).shape == (8, 2)


def test_excluded_parameter_survives_write_by_forward():
    model = create_model(build_lazy_model)
    expected = model[0].weight.detach().clone()
    initialize_model(model, build_lazy_model, exclude="0")
    assert torch.equal(model[0].weight, expected)


def test_dry_run_undoes_write_by_custom_function():
    class ClampWeight(torch.autograd.Function):
        @staticmethod
        def forward(context, weight):
            return weight.data.clamp_(-0.1, 0.1).clone()

        @staticmethod
        def backward(context, gradient):
            return gradient

    layer = nn.Linear(4, 4)
    layer.forward = lambda x: x @ ClampWeight.apply(layer.weight)
    expected = get_state(layer)
    isot.init_(nn.Sequential(layer, nn.Tanh(), nn.Linear(4, 2)), X, seed=0, dry_run=True)
    assert get_state(layer) == expected


def test_excluded_spectral_norm_keeps_its_vectors():
    model = nn.Sequential(parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 2))
    expected = get_state(model[0])
    isot.init_(model, X, seed=0, exclude="0", force=True)
    assert get_state(model[0]) == expected
