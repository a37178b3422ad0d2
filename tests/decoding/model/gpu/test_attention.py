import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from decoding.batch import Batch, Segment
from decoding.model.gpu.host.attention_plan import ONLY_PART, TILE_WORDS, plan_tiles
from decoding.model.gpu.host.shapes import PAGE_SIZE, StepLimits
from decoding.model.gpu.host.step_inputs import StepInputs
from decoding.model.gpu.kernels.attention import tile_tokens
from decoding.model.gpu.self_check import TOLERANCES, attention_error
from decoding.model.layers.attention_hook import AttentionLayer
from decoding.model.layers.kv_cache import LayerShape
from tests.decoding.model.gpu.support import DEVICE, HALF_TYPES, needs_gpu


def segments_of(*specs):
    """From (start, tokens, catalog, its pages). Pages are scattered; equal catalogs begin with the same ones."""
    free = iter(
        random.Random(0).sample(range(1, 2 * sum((s[0] + s[1]) // PAGE_SIZE + 1 for s in specs)), k=_pages(specs))
    )
    catalogs, segments = {}, []
    for start, num_tokens, catalog, num_shared in specs:
        shared = catalogs.setdefault(catalog, [])
        shared += [next(free) for _ in range(num_shared - len(shared))]
        own = [next(free) for _ in range(-(-(start + num_tokens) // PAGE_SIZE) - num_shared)]
        segments.append(Segment([0] * num_tokens, start, shared[:num_shared] + own))
    return segments


def _pages(specs):
    return sum(-(-(start + num_tokens) // PAGE_SIZE) for start, num_tokens, *_ in specs)


RAGGED = segments_of((0, 1, "", 0), (15, 1, "", 0), (16, 1, "", 0), (14, 19, "", 0), (0, 17, "", 0))
LONG = segments_of((700, 3, "", 0))
SHARED = segments_of((170, 2, "a", 10), (40, 1, "", 0), (160, 15, "a", 10), (150, 1, "a", 9), (400, 1, "a", 10))
# The first segment computes the pages that the others read.
ARRIVING_TOGETHER = segments_of((112, 35, "a", 9), (144, 2, "a", 9), (144, 3, "a", 9))


def error(segments, heads=(4, 2), head_dim=16, dtype=torch.float32, max_step_tokens=64, **options):
    shape = LayerShape(AttentionLayer(0, head_dim**-0.5, **options), *heads, head_dim, dtype)
    limits = StepLimits(1, 0, max_step_tokens, len(segments), tile_tokens(heads[0] // heads[1]), num_wanted_tiles=8)
    return attention_error(shape, segments, limits, DEVICE) / TOLERANCES[dtype]


@pytest.mark.parametrize(
    "segments", [RAGGED, LONG, SHARED, ARRIVING_TOGETHER], ids=["ragged", "long", "shared", "together"]
)
@pytest.mark.parametrize("options", [{}, {"window": 37, "softcap": 3.0}], ids=["plain", "window and softcap"])
def test_attention_equals_its_twin(segments, options):
    assert error(segments, **options) < 1


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(("heads", "head_dim"), [((7, 1), 64), ((2, 2), 96), ((4, 1), 128), ((2, 1), 256)])
def test_head_sizes_and_groups(heads, head_dim, dtype):
    assert error(segments_of((130, 11, "a", 8), (128, 1, "a", 8), (0, 2, "", 0)), heads, head_dim, dtype) < 1


def test_more_query_heads_than_a_tile_has_lines():
    assert error(segments_of((20, 2, "", 0)), heads=(71, 1)) < 1


@needs_gpu
@pytest.mark.parametrize("window", [None, 1000])
def test_a_full_step_in_llamas_shape(window):
    specs = [(2048 + 7 * i, 1 + i % 13, str(i % 4), 128) for i in range(60)] + [(300, 1500, "", 0), (20000, 5, "", 0)]
    assert error(segments_of(*specs), (32, 8), 128, torch.bfloat16, 2048, window=window) < 1


def tiles_of(segments, limits):
    shape = limits.shape_for(sum(len(segment.token_ids) for segment in segments), 0)
    plan = plan_tiles(segments, limits, shape.max_parts)
    return shape, plan, np.reshape(plan.tiles, (-1, TILE_WORDS)).tolist()


def test_a_tile_reads_a_catalog_once_for_all_its_sequences():
    segments = segments_of(*[(2048 + 20, 1, "ab"[i % 2], 128) for i in range(32)])
    _, _, tiles = tiles_of(segments, StepLimits(1, 4096))
    assert sum(end - first for *_, first, end, _ in tiles) == 2 * 2048 + 32 * 21


def test_a_short_common_opening_does_not_hide_the_catalogs_behind_it():
    segments = segments_of(*[(2048, 1, "ab"[i % 2], 128) for i in range(8)])
    for segment in segments:
        segment.page_ids[:9] = segments[0].page_ids[:9]
    _, _, tiles = tiles_of(segments, StepLimits(1, 4096))
    assert sum(end - first for *_, first, end, _ in tiles) == 2 * 2048 + 8


def test_one_long_context_is_split_across_the_gpu():
    assert len(tiles_of(segments_of((2047, 1, "", 0)), StepLimits(1, 4096))[2]) == 16


@pytest.mark.parametrize("seed", range(40))
def test_tiles_fit_their_buffer_and_cover_each_rows_keys_once(seed):
    rng = random.Random(seed)
    specs = []
    for _ in range(rng.choice([1, 3, 30])):
        num_shared = rng.choice([0, 8, 9, 200])
        start = num_shared * PAGE_SIZE + rng.choice([0, 5, 3000])
        specs.append((start, rng.choice([1, 2, 17, 65]), rng.choice("ab"), num_shared))
    limits = StepLimits(1, 8192, 2048, len(specs), rng.choice([1, 9, 16, 64]), rng.choice([1, 33, 264]))
    segments = segments_of(*specs)

    shape, plan, tiles = tiles_of(segments, limits)

    assert len(tiles) <= limits.max_tiles(shape)
    assert max(plan.num_parts) <= shape.max_parts
    owners = [(segments[i], n) for i, n in zip(plan.order, plan.num_parts, strict=True) for _ in segments[i].token_ids]
    page_ids = np.frombuffer(plan.page_ids, np.int32).tolist()
    next_keys, next_parts = Counter(), Counter()
    for first_row, num_rows, table, first_key, end_key, part in tiles:
        pages = slice(first_key // PAGE_SIZE, -(-end_key // PAGE_SIZE))
        for row in range(first_row, first_row + num_rows):
            segment, num_parts = owners[row]
            assert (first_key, part) == (next_keys[row], ONLY_PART if num_parts == 1 else next_parts[row])
            assert page_ids[table + pages.start : table + pages.stop] == segment.page_ids[pages]
            next_keys[row], next_parts[row] = end_key, next_parts[row] + 1
    assert [(next_keys[row], next_parts[row]) for row in range(len(owners))] == [
        (segment.start + len(segment.token_ids), num_parts) for segment, num_parts in owners
    ]


def test_a_step_leaves_nothing_of_a_longer_one_behind():
    limits = StepLimits(1, 1024, 64)
    used, fresh = StepInputs(limits, DEVICE), StepInputs(limits, DEVICE)
    used.write(Batch(RAGGED, []))
    views = []
    for inputs in (used, fresh):
        shape = inputs.write(Batch(LONG, []))
        inputs.upload()
        step = inputs.on_device(shape)
        views.append({name: words.tolist() for name, words in vars(replace(step, page_ids=step.page_ids[:44])).items()})
    assert views[0] == views[1]


@pytest.mark.parametrize("max_step_tokens", [1, 100, 2048, 3000])
def test_every_step_has_a_captured_shape_with_little_padding(max_step_tokens):
    limits = StepLimits(1, 1, max_step_tokens)
    shapes = limits.all_shapes()
    assert len(shapes) < 52
    for num_rows in range(1, max_step_tokens + 1):
        for num_points in (0, min(num_rows, 129), num_rows):
            shape = limits.shape_for(num_rows, num_points)
            assert shape in shapes
            assert num_points <= shape.num_logit_rows
            assert num_rows <= shape.num_rows < max(num_rows + 16, num_rows * 1.25)
