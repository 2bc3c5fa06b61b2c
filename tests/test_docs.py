"""The examples in the manual run, and its links and lists of names are current."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from matplotlib import pyplot

import isometry as iso
import isometry.jax
import isometry.torch
from isometry.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    pyplot.close("all")


def remove_numbers(text):
    """Return `text` without whitespace or numbers, whose digits depend on the processor."""
    return re.sub(r"[-+.\de]|\s", "", text)


def assert_command_succeeds(line):
    with pytest.raises(SystemExit) as exit_info:
        main(shlex.split(line)[2:])  # after the prompt and the program's name
    assert not exit_info.value.code, line


@for_each_page
def test_examples_run(page, capsys):
    namespace = {}
    for language, code in CODE_BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, namespace)
        elif language == "text":
            output = remove_numbers(capsys.readouterr().out)
            for excerpt in code.split("..."):
                assert remove_numbers(excerpt) in output
        elif language == "toml":
            Path("example.toml").write_text(code)
            assert iso.predict(iso.load("example.toml")).spread > 0
        elif language == "console":
            for line in code.splitlines():
                assert_command_succeeds(line)


@for_each_page
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", CODE_BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@for_each_page
def test_source_paths_exist(page):
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", page.read_text())
    roots = [ROOT, ROOT / "src/isometry"]
    missing_paths = [path for path in paths if not any((root / path).exists() for root in roots)]
    assert missing_paths == []


@pytest.mark.parametrize(
    "module", [iso, iso.plot, isometry.torch, isometry.jax], ids=lambda module: module.__name__
)
def test_api_page_lists_every_public_name(module):
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in module.__all__ if f"`{name}`" not in text] == []


def test_rescue_example_improves_the_accuracy(capsys):
    runpy.run_path(str(ROOT / "examples/rescue.py"), run_name="__main__")
    before, after = map(int, re.findall(r"accuracy: (\d+)%", capsys.readouterr().out))
    assert before < 60 < 90 < after


def test_paper_example_saves_a_figure_for_each_claim(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["paper.py", str(tmp_path), "64"])
    runpy.run_path(str(ROOT / "examples/paper.py"), run_name="__main__")
    assert {path.stem for path in tmp_path.glob("*.png")} == set(iso.studies.CLAIMS)
