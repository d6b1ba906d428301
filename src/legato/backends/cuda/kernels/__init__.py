"""Kernel templates: each `.cuh` beside the module that says what it accepts."""
