import json
import logging
import subprocess
import sys

import pytest

import isometry as iso

SIMULATE = ["simulate", "--depth", "2", "--width", "8", "--json"]


def test_help_imports_no_numerical_library():
    script = """
import contextlib, io, sys
from isometry.cli import main
for arguments in (["--help"], ["predict", "--help"], ["init", "--help"]):
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        main(arguments)
print({"numpy", "matplotlib", "torch", "jax"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_every_public_name_loads():
    assert all(getattr(iso, name) is not None for name in iso.__all__)


def test_version_is_printed(cli):
    assert cli("--version").stdout == f"isometry {iso.__version__}\n"


@pytest.mark.parametrize(
    "arguments", [[*SIMULATE, "--verbose"], ["--verbose", *SIMULATE], ["-v", *SIMULATE, "-v"]]
)
def test_verbose_logs_each_stage_once(cli, arguments):
    lines = cli(*arguments).stderr.splitlines()
    assert lines
    assert all(" INFO isometry." in line for line in lines)
    assert len(set(lines)) == len(lines)


def test_repeated_verbose_logs_debug_messages(cli):
    assert " DEBUG isometry." in cli(*SIMULATE, "-vv").stderr


def test_verbose_does_not_change_stdout(cli):
    assert json.loads(cli(*SIMULATE, "-v").stdout) == json.loads(cli(*SIMULATE).stdout)


def test_verbose_does_not_outlast_a_failed_command(cli):
    level = logging.getLogger("isometry").level
    assert cli("simulate", "--verbose", "--depth", "two").status == 2
    assert logging.getLogger("isometry").level == level
    assert cli(*SIMULATE).stderr == ""
