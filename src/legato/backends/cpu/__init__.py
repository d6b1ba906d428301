"""The CPU backend: fused loops printed as C, and NumPy's BLAS for products."""
