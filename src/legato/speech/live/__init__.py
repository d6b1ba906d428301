"""Transcribing audio as it is recorded, with any family.

At every step the model hears the last seconds again. Words that are old enough become final, and
the rest are partial text.

    stream    is what a user holds
    mixing    makes one channel of several
    buffer    keeps the audio that steps still need, and chooses each one's window
    hearing   gives a window's words
    settling  tells which of them are new, and which final

`speech.batcher` runs the steps of all streams in shared batches, on a thread.
"""
