"""Covariances over positions: tokens, pixels or the examples of a batch.

With several positions, the state of the activations, of a tangent and of a gradient is a Gram
matrix over the positions. `groups` stores such matrices compactly, and `stages` propagates them.
The other modules compute the expectations that the rules of individual layers need.
"""
