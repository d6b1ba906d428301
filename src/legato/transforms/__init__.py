"""Differentiation and batching. Each traces a function, and then rewrites its graph."""

# These fill the tables of rules for the ops that hold subgraphs.
from legato.transforms import cond_checkpoint_rules, custom_vjp, loop_rules

__all__ = ["cond_checkpoint_rules", "custom_vjp", "loop_rules"]
