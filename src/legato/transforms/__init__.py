"""Differentiation and batching. Each traces a function, and then rewrites its graph."""

# These fill the tables of rules for the ops that hold subgraphs.
from legato.transforms import calls, custom, loops

__all__ = ["calls", "custom", "loops"]
