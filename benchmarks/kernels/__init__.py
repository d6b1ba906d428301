"""Single ops, against the libraries that PyTorch calls."""
