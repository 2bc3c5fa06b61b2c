"""The regrouping of repeated layers."""

import isometry as iso


def test_repeat_equals_its_unrolled_layers():
    body = (iso.Dropout(0.1), iso.Dense(50, "tanh", sigma_b=0.2), iso.LayerNorm())
    repeated = iso.Network([iso.Repeat(body, 5), iso.Dropout(0.3)], input_width=80)
    unrolled = iso.Network([*body * 5, iso.Dropout(0.3)], input_width=80)
    assert iso.compare(iso.predict(repeated), iso.predict(unrolled)).ks < 1e-9
