"""Jacobian operators of traced models, the probe estimator, and measured singular values."""
