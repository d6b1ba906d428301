"""`explain()` and `profile()`."""
