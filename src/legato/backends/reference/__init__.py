"""A NumPy interpreter of the graph as it was traced: the oracle for the other backends."""
