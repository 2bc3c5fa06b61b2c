"""A counter of XLA compilations."""

from contextlib import contextmanager

import jax


@contextmanager
def count_compilations():
    """Yield a list that receives the name of each function that JAX compiles."""
    names = []

    def record_event(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
