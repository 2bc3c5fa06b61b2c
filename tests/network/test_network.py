import pytest

import isometry as iso


def nest_in_repeats(layer, count):
    for _ in range(count):
        layer = iso.Repeat(layer, 1)
    return layer


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (iso.Conv(), {}, "requires pixels"),
        (iso.Conv(kernel=(3, 3)), {"pixels": 8}, "more axes"),
        (iso.Attention(), {"input_width": 8}, "requires tokens"),
        (iso.Attention(), {"tokens": 4}, "requires input_width"),
        (iso.Attention(), {"input_width": 8, "tokens": 4, "batch": 2}, "batch=2"),
        (iso.Dense(singular_values=[1]), {"batch": 2}, "singular_values"),
        (iso.Dense(sigma_b=1, biases="uniform"), {"batch": 2}, "biases='gaussian'"),
        (iso.Dense(), {"tokens": 4, "pixels": 4}, "mutually exclusive"),
        (iso.Residual(iso.Dense(4)), {"input_width": 8}, "maps width 8 to 4"),
        (iso.Repeat([iso.Attention(2), iso.Dense(3)], 2), {"input_width": 8, "tokens": 4}, "=3"),
        (nest_in_repeats(iso.Dense(), 17), {}, "nested at most 16"),
        (iso.Dropout(0.1), {}, "depth must be at least 1"),
    ],
)
def test_inconsistent_network_is_rejected(layer, options, message):
    with pytest.raises(iso.InvalidNetwork, match=message):
        iso.Network(layer, **options)


def test_at_width_preserves_width_ratios():
    assert iso.mlp(widths=[4, 8, 8, 2]).at_width(6) == iso.mlp(widths=[6, 12, 12, 3])
