"""What CTC and transducer models share. Their tokens follow the audio frame by frame."""
