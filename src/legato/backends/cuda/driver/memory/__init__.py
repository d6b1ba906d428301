"""Device and pinned memory, and copies between them."""
