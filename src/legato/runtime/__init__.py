"""Programs, `jit`, eager evaluation and devices."""
