"""`/v1/audio`: a file in, its transcript out."""
