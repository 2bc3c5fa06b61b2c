import json
from pathlib import Path

import pytest

import isometry as iso

# A command, a key of its JSON, and text in its summary.
COMMANDS = [
    ("predict --widths 30,20,10 --activation ReLU --sigma-w 1.4", "log_mean", "atoms"),
    ("predict --depth 20 --width 32", "typical", "condition number"),
    ("predict --depth 40 --critical --sigma-b 0.01", "outliers", "outliers"),
    ("simulate --depth 3 --activation relu --width 20 --trials 2", "spread", "+-"),
    ("verify --depth 32 --activation tanh --critical --width 64", "ks", "consistent"),
    ("converge --depth 2 --width 16,32,64", "rate", "width^"),
    ("critical --activation gelu --depth 50", "q_star", "UNSTABLE"),
    ("critical --depth 50 --residual auto", "branch_scale", "branch_scale"),
    ("phase --points 12 --activation gelu", "depth_scale", "critical line"),
    ("propagate --depth 30", "log_gradient", "gradient mean square"),
]


@pytest.fixture
def low_resolution(monkeypatch):
    """Figures with few pixels, because encoding a PNG file dominates these tests."""
    monkeypatch.setattr("isometry.plot.axes._DOTS_PER_INCH", 40)


@pytest.mark.parametrize(("command", "text"), [(command, text) for command, _, text in COMMANDS])
def test_command_prints_a_summary_with_its_figure(cli, low_resolution, command, text):
    result = cli(*command.split(), "--plot", "figure.png")
    assert result.status == 0
    assert text in result.stdout
    assert Path("figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("command", "key"), [(command, key) for command, key, _ in COMMANDS])
def test_command_prints_strict_json(cli, command, key):
    data = json.loads(cli(*command.split(), "--json").stdout, parse_constant=pytest.fail)
    assert data[key] is not None


def test_zero_singular_value_is_null_in_json(cli):
    data = json.loads(cli("predict", "--depth", "2", "--activation", "relu", "--json").stdout)
    assert data["atoms"] == [{"log_singular_value": None, "mass": 0.5}]


def test_saved_critical_network_has_the_requested_spread(cli):
    cli("critical", "--depth", "9", "--spread", "0.5", "--save", "net.toml")
    assert json.loads(cli("predict", "net.toml", "--json").stdout)["spread"] == pytest.approx(0.5)


def test_phase_of_a_network_file_prints_the_attention_grid(cli):
    iso.save(iso.transformer(1, tokens=4), "net.toml")
    result = cli("phase", "net.toml", "--points", "2")
    assert "rank collapse" in result.stdout
    assert [len(line.split()) for line in result.stdout.splitlines()[-2:]] == [3, 3]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict --depth 0", "at least 1"),
        ("predict --depth 2 --sigma-w nan", "finite"),
        ("predict --depth 2 --sigma-w -1", "positive"),
        ("predict --depth 2 --activation tahn", "'tanh'"),
        ("predict --dept 2", "--depth"),
        ("predict --depth two", "--depth"),
        ("predict", "requires depth or widths"),
        ("predict absent.toml", "No such file"),
        ("predict net.toml --depth 2", "--depth cannot"),
        ("predict --depth 2 --spread 1", "--critical"),
        ("predict --widths 8,x", "comma-separated integers"),
        ("predict --depth 2 --residual auto", "--residual must be a number"),
        ("verify --depth 2 --critical --input-variance 1", "--input-variance cannot"),
        ("predict --depth 2 --width 0", "width must"),
        ("verify --depth 2 --width 10000000", "GiB"),
        ("simulate --depth 2 --seed -1", "seed"),
        ("critical --depth 2 --activation softplus", "no critical point"),
        ("phase --sigma-w 2,1", "LOW,HIGH"),
    ],
)
def test_invalid_input_produces_only_an_error_line(cli, tmp_path, command, message):
    result = cli(*command.split(), "--plot", "figure.png")
    assert result.status != 0
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1
    assert message in result.stderr
    assert not list(tmp_path.iterdir())
