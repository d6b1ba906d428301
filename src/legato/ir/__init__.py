"""The typed graph that every stage reads and writes. Imports nothing else of legato."""
