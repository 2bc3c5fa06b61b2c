"""Fused attention as one node of a graph, with derivatives in memory linear in the tokens."""
