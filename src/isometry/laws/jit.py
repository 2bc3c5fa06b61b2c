"""Numba decorators for the solver's kernels, with a fault-tolerant disk cache.

A stale, corrupt or unwritable cache costs a recompilation and never changes a result.
"""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np

logger = logging.getLogger(__name__)

# The limit on points times panels in one compiled call, which Ctrl-C cannot interrupt.
MAX_WORK_PER_CALL = 500_000

# Kernels allocate nothing, so Numba's reference counting (`_nrt`) is disabled.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# The files that define a kernel, or a constant that a kernel reads.
_SOURCE_PATTERNS = ("laws/*.py", "free/*.py")

# Numba specializes a callee for each literal argument. This cast makes a constant an ordinary
# integer, so that the callee is compiled once.
to_runtime_int: Callable[[int], int] = cast(Any, np.int64)


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` for calls from other compiled functions only."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def compile_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` into its single caller.

    LLVM optimizes all callees again at each level of the call graph, so removing a level shortens
    the compilation.
    """
    return cast(F, numba.njit(function, inline="always", **_OPTIONS))


def compile_vectorized[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` as a kernel whose sums may be reordered for SIMD instructions."""
    fastmath = {"reassoc", "contract"}
    return cast(F, numba.njit(function, no_cpython_wrapper=True, fastmath=fastmath, **_OPTIONS))


def compile_entry_point[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` for calls from Python, without the GIL, and cache its code on disk."""
    if numba.config.DISABLE_JIT:
        return function
    compile_function = numba.njit(nogil=True, **_OPTIONS)
    # Numba compiles the callees into a function, but checks only that function's own file for
    # changes. The cache files are named after the function, so this suffix excludes stale code.
    function.__qualname__ += f"_{_hash_sources()}"
    try:
        dispatcher = numba.njit(function, cache=True, nogil=True, **_OPTIONS)
    except RuntimeError:  # neither the installation nor the user's cache directory is writable
        return cast(F, compile_function(function))

    @wraps(dispatcher)
    def call_kernel(*arguments: Any) -> Any:
        nonlocal dispatcher
        if not dispatcher.signatures:
            logger.info("Loading the kernel %s, or compiling it on first use", function.__name__)
        try:
            return dispatcher(*arguments)
        except Exception:  # kernels never raise, but a corrupt cache file can raise anything
            if not dispatcher.signatures:  # otherwise it compiled, and only the write failed
                logger.info("Recompiling the kernel %s: its cache is corrupt", function.__name__)
                with suppress(OSError):
                    dispatcher.recompile()  # clears the cache, which the next process refills
                dispatcher = compile_function(function)
            return dispatcher(*arguments)

    return cast(F, call_kernel)


@cache
def _hash_sources() -> str:
    """Return a short digest of every source file that a kernel depends on."""
    package_directory = Path(__file__).parents[1]
    paths = sorted(path for pattern in _SOURCE_PATTERNS for path in package_directory.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
