"""The CPU backend: fused loops printed as C, and OpenBLAS for GEMMs."""
