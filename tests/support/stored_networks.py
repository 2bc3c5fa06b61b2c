"""The networks and runs behind the files that release 0.2.0 (ef1be46) wrote for the tests.

The files are in tests/network/release-0.2.0 and tests/simulation/release-0.2.0. They must never be
regenerated: they stand for the files that users have. Together they cover every layer type and
every option of that release.
"""

import isometry as iso

STORED_NETWORKS = {
    "version-1-layers": iso.Network(
        [
            iso.Dense(12, "leaky_relu(0.2)", weights="uniform", sigma_w=1.3, norm="rms"),
            iso.Dense(10, "sin(2)", weights="rademacher", sigma_b=0.1, biases="uniform"),
            iso.Dense(8, "elu(1.5)", weights="gaussian", sigma_b=0.2, biases="rademacher"),
            iso.Dense(activation="gelu", norm=iso.LayerNorm(1e-3), singular_values=[2, 0, 1]),
            iso.Repeat(
                [
                    iso.Residual(
                        [iso.RMSNorm(1e-6), iso.Dense(sigma_w=0.5, singular_values=[1, 3])], 0.5
                    ),
                    iso.Dropout(0.1),
                ],
                times=3,
            ),
            iso.LayerNorm(),
        ],
        input_width=6,
        input_variance=2.0,
    ),
    "version-1-fixed-point": iso.Network(
        iso.Repeat(iso.Dense(activation="tanh", sigma_w=1.05, sigma_b=0.01), 32),
        input_variance=0.05,
        q_star=0.06,
    ),
    "version-2-attention": iso.Network(
        [
            iso.Residual(
                [
                    iso.RMSNorm(),
                    iso.Attention(
                        4,
                        causal=True,
                        rotary=500.0,
                        qk_norm=True,
                        key_value_heads=2,
                        logit_scale=0.5,
                        sigma_v=0.8,
                        sigma_o=1.2,
                        weights="orthogonal",
                    ),
                ],
                0.3,
            ),
            iso.Residual([iso.Attention(), iso.Dropout(0.1)]),
            iso.Gated(12, "gelu_tanh", weights="uniform", sigma_w=1.1, sigma_b=0.1),
            iso.Dense(8),
        ],
        input_width=8,
        tokens=3,
        input_similarity=0.25,
    ),
    "version-2-convolution": iso.Network(
        [
            iso.Conv(6, "relu", kernel=(3, 1), padding="circular", weights="gaussian", sigma_b=0.1),
            iso.BatchNorm(1e-3),
            iso.Conv(activation="tanh", weights="rademacher", sigma_w=1.4, norm="batch"),
            iso.Conv(kernel=5),
        ],
        input_width=4,
        pixels=(3, 2),
        batch=2,
    ),
    "version-2-line": iso.cnn(2, pixels=5),
    "version-2-gated": iso.Network(iso.Gated()),  # version 2 without any position key
    "version-2-similarity": iso.mlp(2, input_similarity=0.5),  # version 2 without any new layer
}

# The arguments of `simulate`, by the name of the trial directory.
STORED_RUNS = {
    "dense": {"network": STORED_NETWORKS["version-1-layers"], "trials": 3, "seed": 1},
    "decoupled": {
        "network": iso.mlp(3, norm="layer"),
        "width": 8,
        "trials": 2,
        "seed": 2,
        "decoupled": True,
    },
    "tokens": {"network": STORED_NETWORKS["version-2-attention"], "trials": 2, "seed": 3},
    "pixels": {"network": STORED_NETWORKS["version-2-convolution"], "trials": 2, "seed": 4},
}
