"""A call neither advances nor rewinds the global generators, whichever threads use them."""

import random
import threading
from random import uniform

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import isometry.torch as isot

CALLS = {
    "diagnose": isot.diagnose,
    "measure": isot.measure,
    "monitor": lambda model, x: isot.monitor(model, x)(),
    "init_": lambda model, x: isot.init_(model, x, seed=0, dry_run=True),
}


def seed_global_generators():
    random.seed(1)
    np.random.seed(1)  # noqa: NPY002
    torch.manual_seed(1)


def sample_global_generators():
    numpy_sample = np.random.rand()  # noqa: NPY002
    return [random.random(), uniform(0, 1), numpy_sample, torch.rand(()).item()]


class NoisyModel(nn.Module):
    """A model that draws from every global generator, and calls `callback` during `forward`."""

    def __init__(self, callback):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.second = nn.Linear(8, 8)
        self.callback = callback

    def forward(self, x):
        x = nn.functional.rrelu(self.first(x), training=True) + sum(sample_global_generators())
        self.callback()
        x = nn.functional.dropout(x, 0.1) + torch.randn_like(x) / 100
        return self.second(x[:, torch.randperm(8)])


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_samples_of_another_thread_are_unaffected(call):
    samples = []

    def sample_in_thread():
        thread = threading.Thread(target=lambda: samples.append(sample_global_generators()))
        thread.start()
        thread.join()

    model, x = NoisyModel(sample_in_thread), torch.randn(4, 8)
    seed_global_generators()
    call(model, x)
    assert samples
    samples.append(sample_global_generators())
    seed_global_generators()
    assert samples == [sample_global_generators() for _ in samples]


def test_seeding_inside_model_does_not_seed_global_generators():
    def seed_generators():
        random.seed(7)
        np.random.seed(7)  # noqa: NPY002
        torch.manual_seed(7)

    model, x = NoisyModel(seed_generators), torch.randn(4, 8)
    seed_global_generators()
    expected = sample_global_generators()
    seed_global_generators()
    isot.diagnose(model, x)
    assert sample_global_generators() == expected


def test_library_functions_are_restored_after_error():
    expected = [random.random, uniform, np.random.rand, torch.default_generator]
    with pytest.raises(ValueError, match="division"):
        isot.diagnose(NoisyModel(lambda: 1 / 0), torch.randn(4, 8))
    actual = [random.random, uniform, np.random.rand, torch.random.default_generator]
    assert actual == expected


def test_a_random_function_stored_on_the_module_is_redirected():
    model = NoisyModel(random.random)
    expected = random.getstate()
    isot.diagnose(model, torch.randn(4, 8))
    assert random.getstate() == expected


def test_sampling_that_bypasses_the_redirects_is_undone_without_other_threads(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # the test runner has threads
    model, x = NoisyModel(stats.norm.rvs), torch.randn(4, 8)
    seed_global_generators()
    expected = sample_global_generators()
    seed_global_generators()
    isot.diagnose(model, x)
    assert sample_global_generators() == expected


@pytest.mark.parametrize("is_attribute", [False, True], ids=["global", "module attribute"])
def test_a_generator_that_another_thread_holds_is_not_rewound(is_attribute, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    rng, samples = np.random.default_rng(0), []
    sample = rng.random if is_attribute else random.random

    def sample_in_thread():
        thread = threading.Thread(target=lambda: samples.append(sample()))
        thread.start()
        thread.join()

    model = NoisyModel(sample_in_thread)
    model.rng = rng
    isot.diagnose(model, torch.randn(4, 8))
    assert samples
    assert sample() not in samples
