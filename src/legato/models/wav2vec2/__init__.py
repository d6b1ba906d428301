"""wav2vec2, HuBERT and WavLM, with a CTC head."""
