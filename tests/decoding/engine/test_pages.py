import random

import pytest

from decoding.engine.pages import PagePool


@pytest.mark.parametrize("seed", range(10))
def test_every_table_reads_its_own_prefix_whatever_happens(seed):
    rng = random.Random(seed)
    pool, size = PagePool(num_pages=24, page_size=2), 2
    slots = {}  # stands in for the KV pool: each slot holds the prefix that it was computed from
    live, num_reused = [], 0

    def compute(table, tokens, start):
        for position in range(start, len(tokens)):
            slots[table.page_ids[position // size], position % size] = tuple(tokens[: position + 1])
        pool.publish(table, tokens, len(tokens))

    for _ in range(1000):
        action = rng.random()
        if action < 0.3:
            tokens = rng.choices([0, 1], [5, 1], k=rng.randrange(1, 14))
            if table := pool.open(tokens, len(tokens) - 1):
                num_reused += table.num_published
                compute(table, tokens, table.num_published * size)
                live.append((table, tokens))
        elif live and action < 0.7:
            table, tokens = rng.choice(live)
            if pool.grow(table, len(tokens) + rng.randrange(1, 6)):
                tokens.append(rng.randrange(2))
                compute(table, tokens, len(tokens) - 1)
        elif live:
            pool.shrink(live.pop(rng.randrange(len(live)))[0], 0)
        for table, tokens in live:
            held = [slots[table.page_ids[p // size], p % size] for p in range(len(tokens))]
            assert held == [tuple(tokens[: p + 1]) for p in range(len(tokens))]
        assert pool.num_available == 24 - len({page_id for table, _ in live for page_id in table.page_ids})
    assert num_reused > 100


def test_eviction_takes_the_end_of_the_oldest_prefix_first():
    pool = PagePool(num_pages=6, page_size=1)
    for tokens in ([1, 2, 3], [4, 5, 6], [7]):
        table = pool.open(tokens, 0)
        pool.publish(table, tokens, len(tokens))
        pool.shrink(table, 0)
    assert pool.open([4, 5, 6], 3).num_published == 3
    assert pool.open([1, 2, 3], 3).num_published == 2


def test_a_snapshot_that_memory_cannot_hold_is_a_cache_miss():
    class State:
        num_copies_left = 1

        def __deepcopy__(self, _):
            State.num_copies_left -= 1
            if State.num_copies_left < 0:
                raise RuntimeError("out of memory")
            return self

    pool = PagePool(8, 2, max_snapshots=4)
    table = pool.open([1, 2, 3, 4], 0)
    table.state["cache"] = State()
    for length in (2, 4):
        pool.publish(table, [1, 2, 3, 4], length)
        pool.take_snapshot(table)
    assert pool.open([1, 2, 3, 4, 5], 4).num_published == 0
    assert pool.num_available == 3
