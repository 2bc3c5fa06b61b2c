"""Corrections to the infinite-width bulk: outliers, and the singular values at a finite width.

The layers' rules reduce a network to `parts`, and `coarse_network` solves those at complex points.
`coupling` and `fluctuations` compute the corrections at such points. `outliers` and
`order_statistics` convert the corrections to singular values.
"""
