import gc
import os
import tempfile

import matplotlib
import pytest
from hypothesis import HealthCheck, settings

from support.frameworks import JaxFramework, TorchFramework

# Scripts that run in processes of their own, and modules that hold no tests.
collect_ignore = ["torch/emulated_device_worker.py", "torch/distributed_worker.py", "support"]
# JAX compiles thousands of tiny programs here, and each runs only a few times.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# With the frameworks loaded, garbage collection at the default threshold takes a fifth of the time.
gc.set_threshold(100_000)
matplotlib.use("agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Give the workers one shared JAX compilation cache."""
    if not hasattr(config, "workerinput"):
        directory = tempfile.TemporaryDirectory()
        config.add_cleanup(directory.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = directory.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def pytest_addoption(parser):
    parser.addoption("--stress", type=int, default=60, help="the number of random networks")
    parser.addoption("--all", action="store_true", help="also run the slowest cases")


def pytest_collection_modifyitems(config, items):
    """Skip the slow JAX cases without --all. Their PyTorch cases test the same shared code."""
    if config.getoption("all"):
        return
    for item in items:
        if item.get_closest_marker("slow_in_jax") and "jax" in item.callspec.id:
            item.add_marker(pytest.mark.skip(reason="slow in JAX: pass --all"))


def pytest_collection_finish(session):
    """Exclude the imported modules from garbage collections until the tests end."""
    gc.freeze()
    session.config.add_cleanup(gc.unfreeze)


@pytest.fixture(params=[TorchFramework, JaxFramework], ids=["torch", "jax"])
def framework(request):
    return request.param()
