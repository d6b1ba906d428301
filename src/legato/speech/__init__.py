"""What every recogniser shares, from a recording to its transcript. `pipeline` shows the order.

A model family gives it one thing, a `decoder.Decoder`. The public names are in `legato.models`.
"""
