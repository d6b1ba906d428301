"""Generating tokens: a paged KV cache, continuous batching, sampling and beam search."""
