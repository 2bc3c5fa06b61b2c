"""`ParameterTransaction` executes all its writes or none, in both frameworks."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from isometry.initialization.transaction import ParameterTransaction

from support.fault_injection import StepInjector, raise_memory_error, send_interrupt


@pytest.fixture(autouse=True)
def default_interrupt_handler():
    """The default SIGINT handler, since a background process inherits an ignored SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def update_state(state, dry_run=False, after_write=lambda: None):
    """Set every item of `state` to 1: the first while staging, and the others at the commit.

    `after_write` runs after each write of the commit. `dry_run` is passed to the transaction.
    """
    transaction = ParameterTransaction(dry_run)

    def stage_state():
        transaction.add_rollback(partial(state.__setitem__, 0, 0))
        state[0] = 1
        for index in range(1, len(state)):
            transaction.add_write(partial(state.__setitem__, index, 1))
            transaction.add_write(after_write)

    transaction.execute(stage_state)


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("inject", [send_interrupt, raise_memory_error])
def test_failure_at_any_line_is_atomic(inject, dry_run):
    counter = StepInjector(every_line=True)
    counter.run_function(partial(update_state, [0] * 3, dry_run))
    for index in range(counter.step_count):
        state = [0] * 3
        with pytest.raises((KeyboardInterrupt, MemoryError)):
            StepInjector(inject, index, True).run_function(partial(update_state, state, dry_run))
        assert set(state) in ([{0}] if dry_run else [{0}, {1}]), index
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, index


def test_repeated_interrupts_do_not_stop_commit():
    state = [0] * 5
    with pytest.raises(KeyboardInterrupt):
        update_state(state, after_write=send_interrupt)
    assert state == [1] * 5


def test_custom_handler_runs_after_commit():
    state, observed_states = [0] * 3, []
    signal.signal(signal.SIGINT, lambda *_: observed_states.append(list(state)))
    update_state(state, after_write=send_interrupt)
    assert observed_states == [[1] * 3]


def test_swallowed_interrupt_prevents_commit():
    transaction, writes = ParameterTransaction(), []

    def swallow_interrupt():
        transaction.add_write(partial(writes.append, 1))
        with suppress(KeyboardInterrupt):
            send_interrupt()

    with pytest.raises(KeyboardInterrupt):
        transaction.execute(swallow_interrupt)
    assert writes == []


def test_commit_works_outside_main_thread():
    state = [0] * 3
    with ThreadPoolExecutor(1) as executor:
        executor.submit(update_state, state).result()
    assert state == [1] * 3


def test_interrupted_initialization_is_atomic(framework):
    model = framework.create_mlp([4, 4, 4], framework.xp.tanh)
    x = framework.sample_normal(8, 4)

    def initialize_model(injector, seed):
        with suppress(KeyboardInterrupt):
            injector.run_function(partial(framework.api.init_, model, x, seed, force=True))
        return [array.tobytes() for array in framework.copy_state(model)]

    states = {seed: initialize_model(counter := StepInjector(), seed) for seed in (1, 0)}
    for index in np.random.default_rng(0).integers(counter.commit_index // 2, size=2):
        assert initialize_model(StepInjector(send_interrupt, index), 1) == states[0], index
    commit_indices = np.linspace(0, counter.step_count - counter.commit_index - 1, 4, dtype=int)
    for seed, index in zip((1, 0, 1, 0), commit_indices, strict=True):
        injector = StepInjector(send_interrupt, index, from_commit=True)
        assert initialize_model(injector, seed) == states[seed], index
