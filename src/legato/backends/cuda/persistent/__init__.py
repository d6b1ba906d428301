"""A loop as one kernel, with a block on each SM and its weights streamed ahead of their use."""
