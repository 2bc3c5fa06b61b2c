import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from isometry.graph.layouts import IndexedLayout, StridedLayout
from isometry.graph.operands import OperandView
from isometry.graph.probes import Prober
from isometry.graph.strides import StridedMap
from isometry.jax.adapter import JaxAdapter

from support.tracing import FunctionModule, sample_input, trace_model

SHAPE = 4, 6, 2
INDICES = np.arange(48, dtype="float32").reshape(SHAPE)
# Each view of a weight, with the class of its layout.
VIEWS = {
    "identity": (lambda weight, xp: weight, StridedLayout),
    "merged transpose": (lambda weight, xp: weight.swapaxes(0, 1).reshape(6, 8), StridedLayout),
    "split slice": (lambda weight, xp: weight.reshape(4, 3, 4)[1:, 1], StridedLayout),
    "step": (lambda weight, xp: weight[:, 1::2], StridedLayout),
    "broadcast": (lambda weight, xp: xp.broadcast_to(weight[2], (3, 6, 2)), StridedLayout),
    "flip": (lambda weight, xp: xp.flip(weight, (1,)), IndexedLayout),
    "roll": (lambda weight, xp: xp.roll(weight, 1), IndexedLayout),
    "uneven step": (lambda weight, xp: weight.reshape(-1)[::5], IndexedLayout),
}


def compute_layout(graph):
    """Return the layout of the first operand of the graph's last product."""
    node = graph.outputs[0].inputs[0]
    [parameter] = graph.parameters.values()
    return OperandView(node, node.shape).compute_layout(parameter, Prober(graph))


def compute_torch_layout(view):
    model = FunctionModule(
        lambda module, x: view(module.weight, torch) * x.sum(), weight=torch.ones(SHAPE)
    )
    return compute_layout(trace_model(model, sample_input(2, 3)))


def compute_expected_write(view):
    expected = np.zeros(INDICES.size, "float32")
    indices = view(INDICES, np)
    expected[indices.astype(int)] = indices + 1
    return expected.reshape(SHAPE)


@pytest.mark.parametrize(("view", "layout_class"), VIEWS.values(), ids=VIEWS)
def test_layout_reads_the_entries_of_the_view(view, layout_class):
    layout = compute_torch_layout(view)
    assert isinstance(layout, layout_class)
    assert np.array_equal(layout.read_values(torch.tensor(INDICES)), view(INDICES, np))
    assert np.array_equal(layout.read_values(INDICES.ravel()), view(INDICES, np))


@pytest.mark.parametrize("view", [view for view, _ in VIEWS.values()], ids=VIEWS)
def test_layout_writes_a_noncontiguous_tensor_in_place(view):
    parameter = torch.zeros(SHAPE[::-1]).permute(2, 1, 0)
    compute_torch_layout(view).write_values(parameter, torch.tensor(view(INDICES, np) + 1))
    assert np.array_equal(parameter, compute_expected_write(view))


@pytest.mark.parametrize("name", ["merged transpose", "split slice", "broadcast", "flip"])
def test_layout_writes_a_jax_array_under_jit(name):
    view, layout_class = VIEWS[name]
    adapter = JaxAdapter(
        jnp.asarray(INDICES), np.ones((2, 3), "float32"), lambda w, x: view(w, jnp) * x.sum()
    )
    layout = compute_layout(adapter.trace())
    assert isinstance(layout, layout_class)
    result = jax.jit(layout.write_values)(np.zeros(SHAPE, "float32"), view(INDICES, np) + 1)
    assert np.array_equal(result, compute_expected_write(view))


def test_strided_read_shares_the_memory_of_the_parameter():
    layout = compute_torch_layout(VIEWS["split slice"][0])
    assert np.shares_memory(layout.read_values(INDICES), INDICES)


def test_composed_strides_equal_the_indices_of_random_views():
    generator = np.random.default_rng(0)
    shapes = [(72,), (6, 12), (2, 3, 12), (4, 2, 9), (3, 4, 2, 3)]
    strided_count = 0
    for _ in range(300):
        parameter_shape, first_shape, second_shape = (shapes[i] for i in generator.choice(5, 3))
        permutation = generator.permutation(len(first_shape))
        axis = generator.integers(len(second_shape))
        selection = slice(int(generator.integers(2)), None, int(generator.integers(1, 4)))
        expected = np.arange(72).reshape(first_shape).transpose(permutation).reshape(second_shape)
        expected = expected[(slice(None),) * axis + (selection,)]
        transpose = StridedMap.from_shape(first_shape).permute_axes(permutation)
        view = StridedMap.from_shape(second_shape).slice_axis(axis, selection)
        index_map = transpose.apply_view(view)
        layout = index_map and StridedLayout.from_map(index_map, expected.shape, parameter_shape)
        if layout:
            strided_count += 1
            assert np.array_equal(layout.read_values(np.arange(72)), expected)
    assert strided_count > 100


@pytest.mark.parametrize(
    ("indices", "expected"),
    [([2, 3, 8, 9], (2, ((2, 6), (2, 1)))), ([0, 1, 3], None)],
    ids=["runs", "irregular"],
)
def test_evenly_spaced_runs_of_indices_are_strided(indices, expected):
    assert StridedMap.from_shape([12]).take_indices(0, np.array(indices)) == expected
