"""The disk cache of compiled kernels, tested across processes with one small kernel."""

import os
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

from isometry.laws import jit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and RLIMIT_FSIZE")

CALLEE_SOURCE = """
from package.laws.jit import compile_kernel

@compile_kernel
def get_constant():
    return {}
"""
ENTRY_POINT_SOURCE = """
from package.free.callee import get_constant
from package.laws.jit import compile_entry_point

@compile_entry_point
def get_value():
    return get_constant()
"""
# Initializes Numba once, and forks for each line of input. Each child imports the package afresh.
FORK_SERVER_SOURCE = """
import os, resource, sys
import numba

numba.njit(lambda: 0)()
for line in sys.stdin:
    if os.fork() == 0:
        if max_file_size := int(line):
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
        from package.free.entry_point import get_value
        print(get_value(), len(get_value.__wrapped__.stats.cache_hits), end="", flush=True)
        os._exit(0)
    os.wait()
    print(flush=True)
"""


class KernelCall(NamedTuple):
    value: int
    cache_hits: int


class KernelPackage:
    """A package in `directory` with a copy of jit.py and a kernel that returns 1."""

    def __init__(self, directory, server):
        self.directory = directory
        self.server = server
        for name in ("laws", "free"):
            (directory / name).mkdir(parents=True)
        shutil.copy(jit.__file__, directory / "laws")
        (directory / "free/entry_point.py").write_text(ENTRY_POINT_SOURCE)
        self.write_callee(1)

    def write_callee(self, value):
        (self.directory / "free/callee.py").write_text(CALLEE_SOURCE.format(value))

    def call_kernel(self, max_file_size=0):
        """Call the kernel in a new process. A `max_file_size` of 0 means no limit."""
        print(max_file_size, file=self.server.stdin, flush=True)
        return KernelCall(*map(int, self.server.stdout.readline().split()))


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("jit")


@pytest.fixture(scope="module")
def fork_server(working_directory):
    with subprocess.Popen(
        [sys.executable, "-B", "-c", FORK_SERVER_SOURCE],
        cwd=working_directory,
        env=os.environ | {"NUMBA_CACHE_DIR": str(working_directory / "package/cache")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        yield server


@pytest.fixture
def cached_package(working_directory, fork_server):
    """The package, after one call has compiled its kernel."""
    package = KernelPackage(working_directory / "package", fork_server)
    assert package.call_kernel() == KernelCall(value=1, cache_hits=0)
    yield package
    shutil.rmtree(package.directory)


def test_second_process_loads_the_cached_kernel(cached_package):
    assert cached_package.call_kernel() == KernelCall(value=1, cache_hits=1)


def test_editing_a_callee_invalidates_the_cache(cached_package):
    cached_package.write_callee(2)
    assert cached_package.call_kernel() == KernelCall(value=2, cache_hits=0)


def test_failed_cache_write_costs_only_a_recompilation(cached_package):
    cached_package.write_callee(2)
    assert cached_package.call_kernel(max_file_size=2000) == KernelCall(value=2, cache_hits=0)
    assert cached_package.call_kernel() == KernelCall(value=2, cache_hits=0)


@pytest.mark.parametrize("pattern", ["*.nbc", "*.nbi"], ids=["data", "index"])
def test_truncated_cache_file_is_rebuilt(cached_package, pattern):
    for path in cached_package.directory.rglob(pattern):
        path.write_bytes(path.read_bytes()[:40])
    assert cached_package.call_kernel() == KernelCall(value=1, cache_hits=0)  # clears the cache
    assert cached_package.call_kernel() == KernelCall(value=1, cache_hits=0)  # refills it
    assert cached_package.call_kernel() == KernelCall(value=1, cache_hits=1)
