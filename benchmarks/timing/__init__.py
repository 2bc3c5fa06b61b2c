"""Timings of the public functions and commands. Each suite module defines `list_cases`."""
