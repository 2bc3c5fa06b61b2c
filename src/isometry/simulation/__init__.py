"""Monte Carlo simulation of networks at finite width.

This package imports neither `isometry.theory` nor `isometry.free`, so it can detect their errors.
"""
