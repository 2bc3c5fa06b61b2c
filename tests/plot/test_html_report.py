import pytest
import torch
from torch import nn

import isometry.torch as isot
from isometry.plot.html_report import render_report_page


@pytest.fixture(scope="module")
def page():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    model.add_module("<b>$x_</b>", nn.Linear(4, 2))
    return render_report_page(isot.diagnose(model, torch.randn(8, 4)), "<b>title")


def test_names_are_escaped(page):
    assert "&lt;b&gt;$x_&lt;/b&gt;" in page
    assert "<b>" not in page


def test_figure_is_embedded(page):
    assert page.count("src=") == page.count('src="data:image/png') == 1
