"""Loops and branches that run on the device."""
