import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from isometry.errors import UnsupportedModel
from isometry.graph import parser
from isometry.graph.activations import identify_block_activation
from isometry.graph.adapter import ExecutionMode
from isometry.graph.blocks import ActivationBlock
from isometry.graph.parse_cache import clear_parse_cache
from isometry.torch.adapter import TorchAdapter

from support.tracing import FunctionModule, parse_model, sample_input

X = sample_input(4, 6, 8)


@pytest.fixture
def matched_graphs(monkeypatch):
    """The graphs on which the patterns have run, since the cache was cleared."""
    graphs = []
    match_blocks = parser.match_blocks

    def record_match(matcher):
        graphs.append(weakref.ref(matcher.graph))
        match_blocks(matcher)

    clear_parse_cache()
    monkeypatch.setattr(parser, "match_blocks", record_match)
    return graphs


def create_encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


def create_buffer_model(function, values):
    model = FunctionModule(function)
    model.register_buffer("values", values)
    return model


def test_a_model_with_new_weights_is_not_matched_again(matched_graphs):
    outlines = [parse_model(create_encoder_layer(), X).format_outline() for _ in range(2)]
    assert len(matched_graphs) == 1
    assert outlines[0] == outlines[1]


def test_a_cached_tree_refers_to_the_new_graph(matched_graphs):
    _, tree = (parse_model(create_encoder_layer(), X) for _ in range(2))
    nodes = {node for block in tree.blocks for node in (*block.nodes, *block.operands)}
    nodes |= {block.multiplier for block in tree.blocks if block.multiplier}
    assert nodes | tree.owners.keys() | set(tree.origins.values()) <= set(tree.graph.nodes)


@pytest.mark.parametrize(
    ("values", "expected"), [([3.0] * 8, "Scale(3)"), (list(range(8)), "Scale(nan)")]
)
def test_a_changed_constant_is_noticed(values, expected):
    model = create_buffer_model(lambda module, x: x * module.values, torch.full((8,), 2.0))
    assert parse_model(model, X).format_outline() == "Scale(2)"
    model.values.copy_(torch.tensor(values))
    assert parse_model(model, X).format_outline() == expected


def test_a_probe_that_read_an_array_is_repeated():
    def normalize(module, x):
        return x / (x.square().mean(-1, keepdim=True) + module.values).sqrt()

    model = create_buffer_model(normalize, torch.linspace(1e-6, 2e-6, 6)[:, None])
    assert parse_model(model, X).has_norms
    model.values *= 1e10
    assert not parse_model(model, X).has_norms


def test_a_custom_function_with_python_state_is_probed_again():
    class Switch(torch.autograd.Function):
        function = staticmethod(torch.tanh)

        @staticmethod
        def forward(ctx, x):
            return Switch.function(x)

    assert parse_model(Switch.apply, X).get_blocks(ActivationBlock)
    Switch.function = torch.neg
    assert not parse_model(Switch.apply, X).get_blocks(ActivationBlock)


def test_a_cached_activation_reads_the_new_parameter(matched_graphs):
    _, tree = (parse_model(nn.PReLU(init=slope), X) for slope in (0.25, 0.5))
    assert len(matched_graphs) == 1
    assert tree.blocks[0].function(np.array([-1.0]))[0] == pytest.approx([-0.5])


def test_the_caches_keep_no_model_alive():
    def apply_layers(module, x):
        hidden = module.layer(x) * module.values
        hidden.register_hook(lambda gradient: module.values * gradient)
        hidden = module.layer(hidden)
        return hidden.tanh() + hidden.sin()  # no named activation

    model = create_buffer_model(apply_layers, torch.arange(8.0))
    model.layer = nn.Linear(8, 8)
    for block in parse_model(model, X).get_blocks(ActivationBlock)[-1:]:
        identify_block_activation(block)
    arrays = model.values, model.layer.weight
    references = [weakref.ref(model), *(weakref.ref(array.untyped_storage()) for array in arrays)]
    del model, block, arrays
    gc.collect()
    assert not any(reference() is not None for reference in references)


def create_custom_activation(compute_derivative):
    """Return x + sin(x) as a custom function whose backward pass uses `compute_derivative`."""

    class CustomActivation(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x + x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * compute_derivative(*ctx.saved_tensors)

    return CustomActivation


def identify_custom_activation(function_class):
    with TorchAdapter(function_class.apply, X, ExecutionMode.CURRENT) as adapter:
        return identify_block_activation(parser.parse_graph(adapter.trace()).blocks[0])[0]


def test_a_custom_activation_can_be_evaluated_after_the_call():
    phi = identify_custom_activation(create_custom_activation(lambda x: 1 + x.cos()))
    assert phi.compute_derivative(np.array([0.123])) == pytest.approx(1 + np.cos(0.123))


def test_a_redefined_backward_pass_is_noticed():
    identify_custom_activation(create_custom_activation(lambda x: 1 + x.cos()))
    with pytest.raises(UnsupportedModel, match="numerical derivative"):
        identify_custom_activation(create_custom_activation(torch.cos))


def test_the_caches_keep_no_custom_function_alive():
    function_class = create_custom_activation(lambda x: 1 + x.cos())
    parse_model(function_class.apply, X)
    reference = weakref.ref(function_class.backward)
    del function_class
    gc.collect()
    assert reference() is None


def test_arguments_with_equal_reprs_are_distinguished():
    class Power(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, options):
            return x**options.exponent

    def apply_powers(x):
        return Power.apply(Power.apply(x, options[0]).cumsum(-1), options[1])

    options = [nn.Module(), nn.Module()]
    options[0].exponent, options[1].exponent = 1, 2
    assert len(parse_model(apply_powers, X).get_blocks(ActivationBlock)) == 1


def test_running_statistics_do_not_invalidate_a_tree(matched_graphs):
    model = nn.BatchNorm1d(6)
    parse_model(model, X)
    model(X)
    assert not parse_model(model, X).prober.volatile_records
    assert len(matched_graphs) == 1
