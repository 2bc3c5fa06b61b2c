"""The documented limits under a memory cap, and SIGINT, each tested in a subprocess."""

import signal
import subprocess
import sys

import pytest

OVERSIZED_INPUT_SCRIPT = """
import resource, numpy as np, isometry as iso
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
law = iso.laws.semicircle()
for call in [
    lambda: iso.mlp(10**7 + 1),
    lambda: iso.mlp(widths=[10**9 + 1, 5]),
    lambda: iso.propagate(iso.mlp(10**5 + 1)),
    lambda: iso.simulate(iso.mlp(2), 8000),
    lambda: iso.simulate(iso.mlp(2), 8, trials=10**6 + 1),
    lambda: iso.haar(20_000),
    lambda: iso.phase_diagram("tanh", 2001),
    lambda: iso.free_power(iso.laws.discrete([1, 2]), 2e7),
    lambda: law.pdf(np.broadcast_to(0.0, 10**8 + 1)),
    lambda: law.stieltjes(np.broadcast_to(1.0, 10**8 + 1)),
    lambda: law.r_transform(np.broadcast_to(0.1, 10**8 + 1)),
    lambda: law.rvs(10**8 + 1),
    lambda: law.moment(201),
]:
    try:
        call()
    except iso.InvalidInput:
        continue
    raise SystemExit(f"line {call.__code__.co_firstlineno} did not raise InvalidInput")
"""

INTERRUPTED_SOLVER_SCRIPT = """
import signal, numpy as np, isometry as iso
signal.signal(signal.SIGINT, signal.default_int_handler)
law = iso.predict(iso.mlp(100, "gelu", residual=0.1)).log_singular_values
law.pdf(0.0)
levels = np.linspace(0.01, 0.99, 3 * 10**6)
signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
signal.alarm(1)
law.ppf(levels)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires a limit on the address space")
def test_oversized_input_is_rejected_before_allocation():
    process = subprocess.run(
        [sys.executable, "-c", OVERSIZED_INPUT_SCRIPT], capture_output=True, text=True
    )
    assert process.stderr == ""
    assert process.returncode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="requires SIGALRM")
def test_sigint_interrupts_a_long_solve():
    process = subprocess.run(
        [sys.executable, "-c", INTERRUPTED_SOLVER_SCRIPT], capture_output=True, timeout=90
    )
    assert process.returncode == -signal.SIGINT
