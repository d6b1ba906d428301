"""GEMV and small-M GEMM. Larger GEMMs go to cuBLASLt."""
