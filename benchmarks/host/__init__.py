"""What the host costs: calls, transfers, compiling and starting."""
