"""The infinite-width theory: signal propagation, predicted spectra and criticality.

`traversal` walks over a network's layers with one rule from `rules` for each layer type. The rules
propagate `activation_moments` and record `jacobian_factors`, whose free product `prediction`
solves. `finite_width` corrects that law at a given width, and `covariance` extends the moments to
networks with tokens, pixels or a batch.
"""
