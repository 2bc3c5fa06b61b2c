import isometry as iso


def test_propagation_has_a_point_for_each_layer(ax):
    iso.plot.propagation(iso.propagate(iso.mlp(7)), ax)
    assert {len(line.get_xdata()) for line in ax.lines} == {7}
