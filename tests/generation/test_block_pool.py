"""Blocks are never lost or given out twice, and a key finds only what was published under it."""

import random

from legato.generation.block_pool import BlockPool


def test_the_least_recently_released_prefix_goes_first_and_from_its_end():
    pool = BlockPool(lambda wanted: 4)
    for name in "ab":
        blocks = pool.allocate(2)
        for number, block in enumerate(blocks):
            pool.publish((name, number), block)
        pool.release(blocks)
    pool.allocate(1)
    assert set(pool.keys) == {("a", 0), ("b", 0), ("b", 1)}
    assert pool.allocate(3, spare=1) is None


def test_random_use_keeps_every_block_accounted_for():
    choose, pool = random.Random(0), BlockPool(lambda wanted: min(wanted, 12))
    held, contents = [], {}
    for _ in range(5000):
        key, action = choose.randrange(20), choose.randrange(3)
        if action == 0 and (blocks := pool.allocate(choose.randint(1, 3))):
            assert not set(blocks) & {x for each in held for x in each}
            contents |= dict.fromkeys(blocks) | {blocks[0]: key}
            pool.publish(key, blocks[0])
            held.append(blocks)
        elif action == 1 and (block := pool.find(key)) is not None:
            assert contents[block] == key
            pool.share([block])
            held.append([block])
        elif held:
            pool.release(held.pop(choose.randrange(len(held))))
        assert pool.used == len({x for each in held for x in each})
