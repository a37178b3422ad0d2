"""A runner without a model. Its logits depend on the whole context, which it reads back from its own KV pages."""

from collections import deque
from dataclasses import replace

import numpy as np

from decoding.batch import StepResult
from decoding.model.eager.sampler import HostPicks

NUM_TOKENS = 500
POISON = 13  # a step with this token fails


class ToyRunner:
    """Like a GPU's: it copies a step's inputs at once, runs steps later and in order, and skips the masks it may."""

    page_size = 4
    max_states = None

    def __init__(self, num_pages, max_steps_in_flight):
        self.num_pages, self.max_steps_in_flight = num_pages, max_steps_in_flight
        self.steps = []  # the segments of each
        self.num_overlaps = 0
        self._slots, self._queue, self._last_picks = {}, deque(), None

    def submit(self, batch):
        assert len(self._queue) < self.max_steps_in_flight
        self.num_overlaps += bool(self._queue)
        segments = [replace(segment, page_ids=list(segment.page_ids)) for segment in batch.segments]
        points = [replace(point, allowed=None) if point.may_skip_mask else point for point in batch.sample_points]
        self.steps.append(segments)
        self._queue.append((segments, points))

    def collect(self):
        segments, points = self._queue.popleft()
        rows = []
        for segment in segments:
            is_pending = segment.pending_pick is not None
            token_ids = [self._last_picks[segment.pending_pick].token_id] if is_pending else segment.token_ids
            if POISON in token_ids and not is_pending and segment.start < 4:
                self._queue.clear()
                raise MemoryError
            for position, token_id in enumerate(token_ids, segment.start):
                self._slots[self._slot(segment, position)] = token_id
                rows.append((segment, position))
        logits = [self._logits(*rows[point.row]) for point in points]
        self._last_picks = HostPicks(logits, points)
        return StepResult(self._last_picks, 1.0)

    def _logits(self, segment, last):
        context = tuple(self._slots[self._slot(segment, position)] for position in range(last + 1))
        logits = np.random.default_rng(abs(hash(context))).standard_normal(NUM_TOKENS, np.float32)
        # After an odd first token the text mostly cycles, so that drafts hit. Letters are what grammars allow.
        logits[64:90] += 2.5
        logits[64 + (context[-1] + 1) % 3] += 4 * (context[0] % 2)
        return logits

    def _slot(self, segment, position):
        return segment.page_ids[position // self.page_size], position % self.page_size
