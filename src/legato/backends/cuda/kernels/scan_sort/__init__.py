"""Prefix scans and sorts."""
