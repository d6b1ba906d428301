"""What every layer may use: errors, locks, caches, threads and files. Knows nothing of arrays."""
