"""The `Spectrum` result types, and the statistical comparison of two spectra."""
