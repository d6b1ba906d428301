"""What `legato transcribe` needs for many files: finding, sharing out and writing them."""
