"""The CUDA backend: kernels compiled by NVRTC, cuBLASLt, one arena and one graph."""
