"""A call restores the Python state that the model's forward pass modifies."""

import copy
import queue
import random
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import isometry.torch as isot

from support.torch_reference import assert_state_equal


class StatefulModel(nn.Module):
    """A model whose `forward` modifies every kind of state that it can reach."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.cache = {}
        self.inputs = []
        self.call_count = torch.zeros(())
        self.running_mean = torch.zeros(8)
        self.helper = SimpleNamespace(counts={"calls": 0})
        self.generator = torch.Generator()

    def forward(self, x):
        self.inputs.append(x)
        nn.functional.batch_norm(x.repeat(2, 1), self.running_mean, torch.ones(8), training=True)
        self.call_count.data = self.call_count + 1
        self.helper.counts["calls"] += 1
        self.layer.weight.data.clamp_(-0.2, 0.2)
        self.layer.bias.data = self.layer.bias.data / 2
        if not hasattr(self, "activation"):
            self.activation = nn.Tanh()
        noise = random.random() + np.random.rand()  # noqa: NPY002
        noise += float(torch.rand((), generator=self.generator))
        return self.activation(self.layer(x) + self.cache.setdefault("table", x[0].sin()) + noise)


def run_monitor(model, x):
    return isot.monitor(model, x)()


def get_generator_states(model):
    _, numpy_key, numpy_position, *_ = np.random.get_state()  # noqa: NPY002
    return {
        "python": random.getstate(),
        "numpy": (numpy_key.tolist(), numpy_position),
        "torch": torch.get_rng_state().tolist(),
        "model": model.generator.get_state().tolist(),
    }


@pytest.mark.parametrize("call", [isot.diagnose, isot.measure, run_monitor])
class TestStatefulModel:
    def test_attributes_are_restored(self, call):
        model = StatefulModel()
        call(model, torch.randn(4, 8))
        assert model.cache == {}
        assert model.inputs == []
        assert model.helper.counts == {"calls": 0}
        assert not hasattr(model, "activation")

    def test_tensors_are_restored(self, call):
        model = StatefulModel()
        expected_state = copy.deepcopy(model.state_dict())
        call(model, torch.randn(4, 8))
        assert model.call_count == 0
        assert not model.running_mean.any()
        assert_state_equal(model, expected_state)

    def test_generators_are_restored(self, call):
        model, x = StatefulModel(), torch.randn(4, 8)
        expected = get_generator_states(model)
        call(model, x)
        assert get_generator_states(model) == expected


def test_cache_shared_by_two_modules_is_restored():
    first, second = StatefulModel(), StatefulModel()
    second.cache = first.cache
    isot.measure(lambda x: second(first(x)), torch.randn(1, 8))
    assert first.cache == {}


def test_overridden_named_parameters_is_supported():
    class CustomSequential(nn.Sequential):
        def named_parameters(self, prefix="", recurse=True):
            return ((name, value) for name, value in super().named_parameters(prefix))

    model, x = nn.Sequential(CustomSequential(nn.Linear(8, 8), nn.Tanh())), torch.randn(16, 8)
    weight = model[0][0].weight
    assert isot.diagnose(model, x).layers[0].name == "0.0"
    assert model[0][0].weight is weight


def create_language_model_with_cache():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=1,
        vocab_size=20,
    )  # fmt: skip
    model, tokens = transformers.LlamaModel(config), torch.randint(20, (2, 5))
    with torch.no_grad():
        return model, tokens, model(tokens).past_key_values


class CacheOwner(nn.Module):
    def __init__(self, model, cache):
        super().__init__()
        self.model, self.cache = model, cache

    def forward(self, tokens):
        return self.model(tokens, cache=self.cache)


@pytest.mark.parametrize("call", [isot.diagnose, isot.measure])
@pytest.mark.parametrize("reference_type", ["argument", "attribute", "closure"])
def test_key_value_cache_is_unchanged(call, reference_type):
    model, tokens, cache = create_language_model_with_cache()
    expected_keys = cache.layers[0].keys.clone()
    if reference_type == "argument":
        call(model, {"input_ids": tokens, "cache": cache})
    elif reference_type == "attribute":
        call(CacheOwner(model, cache), tokens)
    else:
        call(lambda tokens: model(tokens, cache=cache), tokens)
    assert torch.equal(cache.layers[0].keys, expected_keys)


def test_nested_objects_with_slots_are_restored():
    @dataclass(slots=True)
    class Counter:
        count: int = 0

    class CountingLayer(nn.Linear):
        def forward(self, x):
            self.state.counters[0].count += 1
            return super().forward(x)

    model = CountingLayer(4, 4)
    model.state = SimpleNamespace(counters=[Counter()])
    isot.diagnose(model, torch.ones(2, 4))
    assert model.state.counters[0].count == 0


def test_queue_filled_by_another_thread_is_not_restored():
    def produce_in_thread(module, args):
        thread = threading.Thread(target=module.batches.put, args=["batch"])
        thread.start()
        thread.join()

    model = nn.Linear(4, 4)
    model.batches = queue.Queue()
    model.register_forward_pre_hook(produce_in_thread)
    isot.diagnose(model, torch.ones(2, 4))
    assert model.batches.get_nowait() == "batch"


def test_a_tensor_written_in_place_is_detached_from_the_trace():
    class CachingLayer(nn.Linear):
        def forward(self, x):
            return self.cache.copy_(super().forward(x)) * 2

    model = CachingLayer(4, 4)
    model.cache = torch.zeros(2, 4)
    isot.diagnose(model, torch.ones(2, 4))
    assert not model.cache.requires_grad
