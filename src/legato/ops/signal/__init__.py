"""FFTs, spectrograms and resampling."""
