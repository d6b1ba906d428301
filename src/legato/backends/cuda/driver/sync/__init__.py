"""Waiting for streams, and learning of errors on the device."""
