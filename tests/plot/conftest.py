import pytest
from matplotlib.figure import Figure


@pytest.fixture
def ax():
    """Axes whose figure is laid out after the test, which fails on a label that does not parse."""
    figure = Figure()
    yield figure.add_subplot()
    figure.draw_without_rendering()
