"""Benchmarks on models of real size: time, memory and transfers between host and device."""
