"""Numerical linear algebra: Haar matrices, accurate matrix products and Lanczos quadrature."""
