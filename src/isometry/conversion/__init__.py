"""Conversion of a model's block tree to the `Network` that the theory analyzes.

`conversion.convert_model` is the entry point, and `rules` has the rule of each block type.
"""
