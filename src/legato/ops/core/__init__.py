"""`Array`, and what defining, applying and tracing an op take. Imports no family of ops."""
