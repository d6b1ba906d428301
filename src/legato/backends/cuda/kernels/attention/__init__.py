"""FlashAttention, forward and backward, and split-KV decoding."""
