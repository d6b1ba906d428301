"""Chunks are batched by their length."""

import itertools

import numpy as np
import pytest

from legato.speech.bucketing import Bucket, BucketScheduler, patience


def batches_of(lengths, size, is_async):
    """Each batch, as the numbers of its chunks, with how many had been read at its launch."""
    scheduler, batches, numbers = BucketScheduler(is_async), [], itertools.count()
    read = []

    def launch(items):
        batches.append((items, len(read)))
        return lambda: items

    buckets = {x: Bucket(launch, owner=0, length=x, capacity=120 // x) for x in set(lengths)}

    def feed():
        if (number := next(numbers)) < len(lengths):
            read.append(scheduler.submit(buckets[lengths[number]], number))
        return number < len(lengths)

    while scheduler.step(size, feed):
        pass
    return batches


@pytest.mark.parametrize("is_async", [False, True])
def test_every_chunk_is_launched_once_and_soon_among_those_of_about_its_length(is_async):
    lengths = np.random.default_rng(0).choice([1, 8, 10, 20, 24], 2000, p=[0.002, *[0.2495] * 4])
    batches = batches_of(lengths.tolist(), 8, is_async)
    assert sorted(n for items, _ in batches for n in items) == list(range(2000))
    assert all(read - min(items) <= 8 * patience(is_async) for items, read in batches)
    assert all(len(items) <= min(8, 120 // lengths[items].max()) for items, _ in batches)
    padded = sum(len(items) * lengths[items].max() for items, _ in batches)
    assert padded < 1.02 * lengths.sum()
