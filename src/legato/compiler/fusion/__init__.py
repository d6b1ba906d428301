"""Deciding which ops share a kernel, and building its loop nest."""
