"""Decoder-only language models: the Llama family and Qwen3.5."""
