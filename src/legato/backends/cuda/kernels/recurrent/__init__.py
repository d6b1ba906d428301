"""Recurrent cells as persistent kernels, and the gated delta rule."""
