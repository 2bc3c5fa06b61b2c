import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import isometry as iso
from isometry.network.serialization import deserialize_network

from support.position_networks import POSITION_NETWORKS
from support.stored_networks import STORED_NETWORKS

RELEASE_DIRECTORY = Path(__file__).parent / "release-0.2.0"
FORMAT_1_DIRECTORY = Path(__file__).parent / "format-1"  # written by commit 770c2ce
NESTED_NETWORK = iso.Network(
    [
        iso.Dense(30, "leaky_relu(0.2)", weights="uniform", sigma_b=0.1, norm=iso.LayerNorm(1e-3)),
        iso.Repeat(
            [
                iso.Residual([iso.RMSNorm(), iso.Dense(singular_values=[1, 2])], 0.5),
                iso.Dropout(0.1),
            ],
            3,
        ),
    ],
    input_width=20,
    input_variance=2.0,
)


@pytest.mark.parametrize("file_name", ["net.toml", "net.JSON"])
def test_saved_network_loads_equal(tmp_path, file_name):
    iso.save(NESTED_NETWORK, tmp_path / file_name)
    assert iso.load(tmp_path / file_name) == NESTED_NETWORK
    assert [path.name for path in tmp_path.iterdir()] == [file_name]


def test_custom_activation_cannot_be_saved(tmp_path):
    with pytest.raises(iso.InvalidNetwork, match="only built-in activations"):
        iso.save(iso.mlp(2, np.tanh), tmp_path / "net.toml")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".toml", ".json"])
@pytest.mark.parametrize("name", STORED_NETWORKS)
def test_released_file_loads_completely(name, suffix):
    assert iso.load(RELEASE_DIRECTORY / f"{name}{suffix}") == STORED_NETWORKS[name]


@pytest.mark.parametrize("suffix", [".toml", ".json"])
@pytest.mark.parametrize("name", STORED_NETWORKS)
def test_saved_file_is_identical_to_released_file(tmp_path, name, suffix):
    path = tmp_path / f"{name}{suffix}"
    iso.save(STORED_NETWORKS[name], path)
    assert path.read_text() == (RELEASE_DIRECTORY / path.name).read_text()


@pytest.mark.parametrize("file_name", ["net.toml", "net.json"])
def test_earliest_format_1_file_loads_completely(file_name):
    block = iso.Residual((iso.LayerNorm(), iso.Dense(activation="gelu")), 0.2)
    layers = iso.Dense(8, "tanh", sigma_b=0.1), iso.Repeat((block,), 3), iso.Dropout(0.1)
    assert iso.load(FORMAT_1_DIRECTORY / file_name) == iso.Network(layers, input_width=6)


def test_loader_tolerates_manual_formatting(tmp_path):
    text = '\ufeffformat_version = 1\r\n\r\nDepth = 1e3\r\nSigma-W = 2\r\nactivation = " ReLU"\r\n'
    (tmp_path / "net.toml").write_bytes(text.encode())
    assert iso.load(tmp_path / "net.toml") == iso.mlp(1000, "relu", sigma_w=2.0)


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.toml", b"depth = 2\nsigma_v = 1", "unknown key 'sigma_v'. Did you mean"),
        ("a.toml", b"format_version = 3\nnew = 1", "format_version must be .* 1 to 2 .* got 3"),
        ("a.toml", b"depth = ", "not valid TOML"),
        ("a.toml", b"depth = 2\nDepth = 3", "twice"),
        ("a.toml", b"depth = true", "must be an integer"),
        ("a.toml", b"depth = 2\nsigma_w = nan", "finite"),
        ("a.toml", b"depth = 2\nsigma_b = -1", "at least 0"),
        ("a.toml", b"depth = 2\nheads = 2", "heads requires the design transformer"),
        ("a.toml", "depth = 2".encode("utf-16"), "UTF-8"),
        ("a.toml", b"", "requires depth or widths"),
        ("a.json", b"[" * 100_000, "not valid JSON"),
        ("a.json", b'{"depth": 1, "depth": 2}', "twice"),
        ("a.json", b'{"layers": [{"type": "dropout"}]}', "layer 1: a dropout layer .* 'rate'"),
        ("a.json", b'{"layers": [{"width": 3}]}', "input_width"),
        ("a.json", b'{"layers": [{}], "depth": 1}', "'depth' cannot be combined with 'layers'"),
        ("a.yaml", b"depth: 2", "toml or .json"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_error_names_the_cause(tmp_path, file_name, content, message):
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(iso.InvalidNetwork, match=message):
        iso.load(tmp_path / file_name)


KEY_NAMES = """depth widths layers type width activation norm branch times rate residual scale
dropout singular_values sigma_w q_star input_width"""
KEYS = st.sampled_from(KEY_NAMES.split())
STRINGS = st.sampled_from(["dense", "repeat", "residual", "dropout", "relu", "elu(0)", "layer", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | STRINGS,
    lambda items: st.lists(items, max_size=3) | st.dictionaries(KEYS, items, max_size=3),
)


@settings(max_examples=400)
@given(
    st.dictionaries(KEYS, VALUES, max_size=3)
    | st.fixed_dictionaries({"layers": st.lists(VALUES, max_size=2)})
)
def test_arbitrary_data_raises_only_invalid_network(data):
    with contextlib.suppress(iso.InvalidNetwork):
        assert deserialize_network(json.loads(json.dumps(data))).depth >= 1


@pytest.fixture(scope="module")
def saved_contents(tmp_path_factory):
    paths = [tmp_path_factory.getbasetemp() / name for name in ("net.toml", "net.json")]
    for path in paths:
        iso.save(NESTED_NETWORK, path)
    return [(path, path.read_bytes()) for path in paths]


@settings(max_examples=300)
@given(
    st.integers(0, 1),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 5), st.binary(max_size=3)), max_size=3),
)
def test_corrupt_file_raises_only_invalid_network(saved_contents, file_index, edits):
    path, original = saved_contents[file_index]
    content = bytearray(original)
    for relative_offset, removed_count, inserted in edits:
        start = int(relative_offset * len(content))
        content[start : start + removed_count] = inserted
    path.write_bytes(content)
    with contextlib.suppress(iso.InvalidNetwork):
        assert iso.load(path).depth >= 1


@pytest.mark.parametrize("network", POSITION_NETWORKS.values(), ids=POSITION_NETWORKS)
@pytest.mark.parametrize("suffix", ["toml", "json"])
def test_saved_network_with_positions_loads_equal(tmp_path, network, suffix):
    path = tmp_path / f"network.{suffix}"
    iso.save(network, path)
    assert iso.load(path) == network
