"""FFTs that stay on the SM, and the mel spectrogram on top of them."""
