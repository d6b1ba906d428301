"""Whole models, with real shapes and random weights."""
