"""From a graph to a `Plan`: simplify, select, fuse, and give every value a place in memory."""
