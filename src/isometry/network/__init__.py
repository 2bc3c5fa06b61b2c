"""Immutable descriptions of networks: layers, activation functions, traversal and files."""
