"""Rewrites that change roundings, and so are applied only where an importer asks."""
