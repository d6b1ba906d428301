"""Dynamic sizes, and the small tensors that hold them."""
