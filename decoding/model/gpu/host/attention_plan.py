"""Cuts a step's attention into tiles: a few adjacent query rows against one range of keys.

Sequences that begin with the same pages are laid side by side, so that one tile takes queries from
several of them and reads the shared prefix once (cascade attention). Long ranges are split into parts until
the GPU is full (split-KV). A row's parts are merged afterwards, by log-sum-exp.
"""

import itertools
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from decoding.batch import Segment
from decoding.model.gpu.host.shapes import PAGE_SIZE, StepLimits

# A tile is six words: first row, rows, start of its page table, first key, end of the keys, part.
TILE_WORDS = 6
ONLY_PART = -1  # the tile sees all keys of its rows, and writes their output itself

# Below this many keys, a part costs more to merge than it saves.
_MIN_PART_KEYS = 128


class TilePlan(NamedTuple):
    order: list[int]  # indexes of the segments, in the order of their rows; the next two lists follow it
    table_starts: list[int]
    num_parts: list[int]
    page_ids: bytes  # all page tables, end to end, as 32-bit words
    tiles: list[int]


class _Span(NamedTuple):
    """Keys that some adjacent segments all read."""

    segments: range
    first_key: int
    num_keys: int


def plan_tiles(segments: list[Segment], limits: StepLimits, max_parts: int) -> TilePlan:
    tables = [array("i", s.page_ids[: -(-(s.start + len(s.token_ids)) // PAGE_SIZE)]).tobytes() for s in segments]
    order = sorted(range(len(segments)), key=tables.__getitem__)
    segments, tables = [segments[index] for index in order], [tables[index] for index in order]
    first_rows = [0, *itertools.accumulate(len(segment.token_ids) for segment in segments)]
    table_starts = [0, *itertools.accumulate(len(table) // 4 for table in tables[:-1])]
    spans = list(_spans(segments, tables))
    size = limits.tile_tokens
    tile_rows = [range(first_rows[span.segments.start], first_rows[span.segments.stop], size) for span in spans]
    work = sum(len(rows) * span.num_keys for span, rows in zip(spans, tile_rows, strict=True))
    wanted_keys = max(-(-work // limits.num_wanted_tiles), _MIN_PART_KEYS)
    num_parts = [0] * len(segments)
    tiles: list[int] = []
    for (members, first_key, num_keys), rows in zip(spans, tile_rows, strict=True):
        first_part, is_shared = num_parts[members.start], len(members) > 1
        room = max_parts // 2 if is_shared else max_parts - first_part
        part_keys = -(-max(wanted_keys, -(-num_keys // room)) // PAGE_SIZE) * PAGE_SIZE
        end, table_start = first_key + num_keys, table_starts[members.start]
        starts = range(first_key, end, part_keys)
        num_parts[members.start : members.stop] = [first_part + len(starts)] * len(members)
        is_whole = not is_shared and first_part + len(starts) == 1
        # A prompt's last rows see the most keys, so they start first.
        for row in reversed(rows):
            num_rows = min(size, rows.stop - row)
            for part, start in enumerate(starts, ONLY_PART if is_whole else first_part):
                tiles += (row, num_rows, table_start, start, min(start + part_keys, end), part)
    return TilePlan(order, table_starts, num_parts, b"".join(tables), tiles)


def _spans(segments: list[Segment], tables: list[bytes]) -> Iterator[_Span]:
    """For each group of neighbours, the keys that they share and then the keys of each."""
    first = 0
    while first < len(segments):
        stop, num_shared = first + 1, segments[first].start
        while stop < len(segments):
            common = min(num_shared, segments[stop].start, _common_pages(tables[stop - 1], tables[stop]) * PAGE_SIZE)
            # A segment that shares less shortens the span for all. It joins only if more reads are saved.
            if common < _MIN_PART_KEYS or common * (stop - first) < num_shared * (stop - first - 1):
                break
            stop, num_shared = stop + 1, common
        if stop - first > 1:
            yield _Span(range(first, stop), 0, num_shared)
        else:
            num_shared = 0
        for index in range(first, stop):
            segment = segments[index]
            yield _Span(range(index, index + 1), num_shared, segment.start + len(segment.token_ids) - num_shared)
        first = stop


def _common_pages(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other))
    differing_bits = (int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])).bit_length()
    return (length * 8 - differing_bits) // 32
