"""`describe` on attention layers, and on the transformers of Hugging Face's library."""

from functools import cache

import pytest
import torch
import transformers
from pytest import approx

import isometry as iso
import isometry.torch as isot
from isometry.network.traversal import iterate_leaves

from support.frameworks import JaxFramework, TorchFramework

WIDTH = 64
INITIALIZER_RANGE = 0.06
BASE_CONFIG = {
    "hidden_size": WIDTH,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": INITIALIZER_RANGE,
}
CONFIG_OVERRIDES = {
    "Llama": {"num_key_value_heads": 2},
    "Qwen3": {"num_key_value_heads": 4, "head_dim": 16},
    "Mistral": {"num_key_value_heads": 4, "sliding_window": 4},
    "GPTNeoX": {"use_parallel_residual": False},
}
PLAIN_ATTENTION = {
    "heads": 4,
    "causal": False,
    "rotary": False,
    "qk_norm": False,
    "key_value_heads": None,
}
EXPECTED_ATTENTION = {
    "GPT2": PLAIN_ATTENTION | {"causal": True},
    "Llama": PLAIN_ATTENTION | {"causal": True, "rotary": 10_000, "key_value_heads": 2},
    "Qwen3": PLAIN_ATTENTION | {"causal": True, "rotary": 10_000, "qk_norm": True},
    "Bert": PLAIN_ATTENTION,
    "ViT": PLAIN_ATTENTION,
}
parametrize_architectures = pytest.mark.parametrize("architecture", EXPECTED_ATTENTION)


@cache
def create_transformer(architecture):
    """Return a small model of `architecture`, and its input."""
    torch.manual_seed(0)
    if architecture == "ViT":
        config = transformers.ViTConfig(image_size=32, patch_size=8, **BASE_CONFIG)
        return transformers.ViTModel(config), torch.randn(1, 3, 32, 32)
    options = BASE_CONFIG | CONFIG_OVERRIDES.get(architecture, {})
    config = getattr(transformers, f"{architecture}Config")(vocab_size=2000, **options)
    return getattr(transformers, f"{architecture}Model")(config), torch.randint(5, 2000, (2, 16))


@cache
def describe_transformer(architecture):
    return isot.describe(*create_transformer(architecture))


@cache
def measure_transformer(architecture):
    memory = None if architecture == "ViT" else 1e8
    return isot.measure(*create_transformer(architecture), memory=memory)


def find_first_attention(network):
    layers = (layer for layer, _ in iterate_leaves(network.layers))
    return next(layer for layer in layers if isinstance(layer, iso.Attention))


@parametrize_architectures
def test_the_attention_options_are_identified(architecture):
    attention = find_first_attention(describe_transformer(architecture))
    expected = EXPECTED_ATTENTION[architecture]
    assert {field: getattr(attention, field) for field in expected} == expected


@parametrize_architectures
def test_the_token_count_includes_any_class_token(architecture):
    assert describe_transformer(architecture).tokens == (17 if architecture == "ViT" else 16)


@parametrize_architectures
def test_the_logit_scale_follows_from_the_projections(architecture):
    attention = find_first_attention(describe_transformer(architecture))
    expected = 1 if attention.qk_norm else WIDTH * INITIALIZER_RANGE**2
    assert attention.logit_scale == approx(expected, rel=0.05)


@parametrize_architectures
def test_the_prediction_matches_a_library_transformer(architecture):
    prediction = iso.predict(describe_transformer(architecture))
    comparison = iso.compare(prediction, measure_transformer(architecture))
    assert comparison.ks < prediction.cdf_error
    assert comparison.consistent


def test_the_measurement_is_accurate_if_norms_make_the_jacobian_singular():
    assert measure_transformer("ViT").error < 1e-3


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("Mistral", "mask that is not causal"),
        ("Bloom", "bias on its logits"),
        ("GPTNeoX", "not rotary on every channel"),
    ],
)
def test_the_error_names_unsupported_attention(architecture, reason):
    with pytest.raises(iso.UnsupportedModel, match=f"att.*{reason}"):
        describe_transformer(architecture)


@cache
def describe_builtin_attention(framework_class):
    """Return the API, a residual attention block of `framework_class`, its input and network.

    The block uses the framework's built-in attention layer.
    """
    framework = framework_class()
    if framework_class is JaxFramework:
        attention = framework.nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=framework.rngs)
        model = framework.create_model(lambda layers, x: x + layers[0](x), attention)
    else:

        def forward(layers, x):
            tokens_first = x.transpose(0, 1)
            output, _ = layers[0](tokens_first, tokens_first, tokens_first)
            return x + output.transpose(0, 1)

        model = framework.create_model(forward, framework.nn.MultiheadAttention(WIDTH, 4))
    x = framework.sample_normal(2, 12, WIDTH)
    return framework.api, model, x, framework.api.describe(model, x)


parametrize_frameworks = pytest.mark.parametrize(
    "framework_class", [TorchFramework, JaxFramework], ids=["torch", "jax"]
)


@parametrize_frameworks
def test_the_shape_of_builtin_attention_is_identified(framework_class):
    *_, network = describe_builtin_attention(framework_class)
    assert network.tokens == 12
    assert network.layers[0].branch[0].heads == 4


@parametrize_frameworks
def test_the_prediction_matches_builtin_attention(framework_class):
    api, model, x, network = describe_builtin_attention(framework_class)
    assert iso.compare(iso.predict(network), api.measure(model, x)).ks < 0.05


def test_a_long_bfloat16_input_gives_the_same_attention():
    torch.manual_seed(0)
    options = BASE_CONFIG | CONFIG_OVERRIDES["Llama"] | {"num_hidden_layers": 1}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=100, **options))
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    attention = find_first_attention(isot.describe(model, torch.randint(100, (1, 600))))
    expected = EXPECTED_ATTENTION["Llama"]
    assert {field: getattr(attention, field) for field in expected} == expected
