import pytest

import isometry as iso


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: iso.transformer(2, width=100, heads=3), "divide the width, got heads=3 .*=100"),
        (lambda: iso.transformer(2, width=100), "heads is required"),
        (lambda: iso.transformer(2, tokens=2**20 + 1), "tokens"),
        (lambda: iso.transformer(2, 12, 4, rotary=True), "even head size, got width=12 // heads=4"),
        (lambda: iso.transformer(2, key_value_heads=5), "must divide"),
        (lambda: iso.cnn(2, kernel=4), "odd"),
        (lambda: iso.cnn(2, pixels=(300, 300)), "side"),
        (lambda: iso.cnn(2, "sin"), "periodic"),
        (lambda: iso.mlp(2, norm="batch"), "batch size"),
        (lambda: iso.mlp(3, widths=[4, 4]), "depth=3 is inconsistent"),
    ],
)
def test_invalid_design_is_rejected(build, message):
    with pytest.raises(iso.InvalidNetwork, match=message):
        build()


def test_readout_layer_has_no_activation():
    network = iso.mlp(widths=[4, 6, 6, 6], activation="relu", readout=True)
    assert network.layers == (iso.Repeat(iso.Dense(6, "relu"), 2), iso.Dense(6))


def test_gpt2_scaling_matches_the_paper():
    [blocks, _] = iso.transformer(50, scaling="gpt2").layers
    assert [block.scale for block in blocks.layers] == [0.1, 0.1]


def test_deepnorm_scaling_matches_the_paper():
    [blocks] = iso.transformer(8, scaling="deepnorm").layers
    attention_block = blocks.layers[0]
    assert attention_block.scale == pytest.approx(0.5)
    assert attention_block.branch[0].sigma_v == pytest.approx(8**-0.5)
