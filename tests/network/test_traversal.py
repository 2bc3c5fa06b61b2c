import isometry as iso
from isometry.network.traversal import iterate_leaves, iterate_trunk, iterate_unrolled, map_layers

DENSE = iso.Dense()
DROPOUT = iso.Dropout(0.1)
BLOCK = iso.Residual(iso.Repeat(DENSE, 3))
LAYERS = (iso.Repeat([BLOCK, DROPOUT], 2), DENSE)


def test_leaves_have_the_product_of_the_enclosing_repeat_counts():
    assert list(iterate_leaves(LAYERS)) == [(DENSE, 6), (DROPOUT, 2), (DENSE, 1)]


def test_trunk_excludes_residual_branches():
    assert list(iterate_trunk(LAYERS)) == [BLOCK, DROPOUT, DENSE]


def test_unrolled_layers_are_in_execution_order():
    assert list(iterate_unrolled(LAYERS)) == [BLOCK, DROPOUT, BLOCK, DROPOUT, DENSE]


def test_map_layers_reaches_nested_layers():
    relu = iso.Dense(activation="relu")
    actual = map_layers(lambda layer: relu if layer == DENSE else layer, LAYERS)
    assert actual == (iso.Repeat([iso.Residual(iso.Repeat(relu, 3)), DROPOUT], 2), relu)
