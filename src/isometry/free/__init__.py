"""Free convolution of probability laws: the solver, and the laws that it evaluates.

This package is independent of neural networks. docs/solver.md derives the method.
"""
