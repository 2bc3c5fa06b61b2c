import pytest

import isometry as iso


@pytest.mark.parametrize(
    ("network", "scale", "label"),
    [
        (iso.critical("tanh", 8), "linear", "singular value $s$"),
        (iso.mlp(3, "linear"), "linear", "singular value $s$"),
        (iso.mlp(8, "relu"), "log", "singular value $s$"),
        (iso.mlp(300, "linear", weights="gaussian"), "linear", r"$\ln s$"),
    ],
)
def test_axis_matches_the_range_of_the_spectrum(ax, network, scale, label):
    iso.plot.spectrum(iso.predict(network), iso.simulate(network, 32, seed=0), ax=ax)
    assert ax.get_xscale() == scale
    assert ax.get_xlabel() == label


def test_legend_lists_the_escaped_label_before_the_atoms(ax):
    iso.plot.spectrum(iso.predict(iso.mlp(8, "relu")), labels=[r"_cost $\oops$"], ax=ax)
    texts = [text.get_text().strip() for text in ax.get_legend().get_texts()]
    assert texts == [r"_cost \$\oops\$", "50.0% at 0"]


def test_wrong_label_count_is_rejected(ax):
    with pytest.raises(iso.InvalidInput, match="got 2 for 1"):
        iso.plot.law([0.0, 1.0], labels=["a", "b"], ax=ax)
