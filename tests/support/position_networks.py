"""Small networks with tokens, pixels or a batch, which cover every layer that mixes positions."""

import isometry as iso

_SIZES = {"width": 256, "heads": 8, "tokens": 24}
POSITION_NETWORKS = {
    "causal": iso.transformer(3, causal=True, logit_scale=2.0, **_SIZES),
    "post-norm": iso.transformer(3, post_norm=True, dropout=0.1, **_SIZES),
    "llama": iso.transformer(3, causal=True, rotary=True, gated=True, key_value_heads=4, **_SIZES),
    "qk-norm": iso.transformer(3, qk_norm=True, weights="orthogonal", scaling="gpt2", **_SIZES),
    "padded": iso.cnn(4, "tanh", pixels=(3, 5), weights="gaussian", sigma_w=1.4, sigma_b=0.3),
    "long": iso.cnn(4, pixels=40, kernel=5, weights="gaussian", sigma_w=1.5, residual=0.5),
    "batch": iso.mlp(4, "tanh", norm="batch", batch=16, input_similarity=0.3),
}
