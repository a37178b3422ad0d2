"""Writes all that a forward pass reads into one buffer, at places that depend only on the step's shape."""

import itertools
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decoding.batch import Batch
from decoding.model.gpu.host.attention_plan import TILE_WORDS, plan_tiles
from decoding.model.gpu.host.shapes import PAGE_SIZE, StepLimits, StepShape
from decoding.model.gpu.host.staging import Staging
from decoding.model.layers.kv_cache import find_slots

Words = TypeVar("Words", NDArray[np.int32], Tensor)


@dataclass(frozen=True)
class StepViews(Generic[Words]):
    """Padding is zero throughout: a row of no parts stores nothing, and a tile of no rows reads nothing."""

    token_ids: Words  # [rows]
    positions: Words  # [rows]
    slots: Words  # [rows]: where in the pool each row's key and value go
    num_parts: Words  # [rows]
    pending_picks: Words  # [rows]: one more than `Segment.pending_pick`, or 0
    logit_rows: Words  # [logit rows]: the row of each sample point
    tiles: Words  # [tiles * TILE_WORDS]
    page_ids: Words  # last, so that an upload ends where the step's tables end


class StepInputs:
    def __init__(self, limits: StepLimits, device: torch.device) -> None:
        self._limits = limits
        self._bounds = {shape: _bounds(limits, shape) for shape in limits.all_shapes()}
        max_page_ids = min(limits.max_num_seqs, limits.max_step_tokens) * -(-limits.max_length // PAGE_SIZE)
        num_words = max(bounds[-1].start for bounds in self._bounds.values()) + max_page_ids
        # Graphs hold the device side's address. The host writes one step while the last may still await its upload.
        self._staging = Staging(num_words, device)
        self._other_staging = Staging(num_words, device, self._staging.on_device)
        self._row_numbers = np.arange(limits.max_step_tokens)
        self._num_words = 0

    def on_device(self, shape: StepShape) -> StepViews[Tensor]:
        return self._views(self._staging.on_device, shape)

    def write(self, batch: Batch) -> StepShape:
        lengths = [len(segment.token_ids) for segment in batch.segments]
        num_rows = sum(lengths)
        shape = self._limits.shape_for(num_rows, len(batch.sample_points))
        plan = plan_tiles(batch.segments, self._limits, shape.max_parts)
        self.write_padding(shape)
        views = self._views(self._staging.on_host, shape)
        page_ids = np.frombuffer(plan.page_ids, np.int32)
        views.page_ids[: len(page_ids)] = page_ids
        self._num_words += len(page_ids)
        views.tiles[: len(plan.tiles)] = plan.tiles

        token_ids: list[int] = []
        row_shifts = [0] * len(lengths)  # from a segment's rows in the batch to its rows here
        position_shifts = []
        batch_rows = [0, *itertools.accumulate(lengths)]
        for index in plan.order:
            segment = batch.segments[index]
            row_shifts[index] = len(token_ids) - batch_rows[index]
            position_shifts.append(segment.start - len(token_ids))
            if segment.pending_pick is not None:
                views.pending_picks[len(token_ids)] = segment.pending_pick + 1
            token_ids += segment.token_ids
        by_segment = np.array([position_shifts, plan.table_starts, plan.num_parts])
        shifts, table_starts, num_parts = by_segment.repeat([lengths[index] for index in plan.order], axis=1)
        positions = self._row_numbers[:num_rows] + shifts
        views.token_ids[:num_rows] = token_ids
        views.positions[:num_rows] = positions
        views.slots[:num_rows] = find_slots(page_ids, table_starts * PAGE_SIZE + positions, PAGE_SIZE)
        views.num_parts[:num_rows] = num_parts
        new_rows = self._row_numbers[:num_rows] + np.array(row_shifts).repeat(lengths)
        views.logit_rows[: len(batch.sample_points)] = new_rows[[point.row for point in batch.sample_points]]
        return shape

    def write_padding(self, shape: StepShape) -> None:
        """A step of this shape that touches no page."""
        self._staging, self._other_staging = self._other_staging, self._staging
        self._num_words = self._bounds[shape][-1].start
        self._staging.on_host[: self._num_words] = 0

    def upload(self) -> None:
        self._staging.upload(self._num_words)

    def _views(self, words: Any, shape: StepShape) -> StepViews[Any]:
        return StepViews(*(words[bounds] for bounds in self._bounds[shape]))


def _bounds(limits: StepLimits, shape: StepShape) -> list[slice]:
    """Each field starts at a multiple of 16 bytes: Triton compiles a kernel again for another alignment."""
    bounds, start = [], 0
    for size in (*[shape.num_rows] * 5, shape.num_logit_rows, limits.max_tiles(shape) * TILE_WORDS):
        bounds.append(slice(start, start + size))
        start += -(-size // 4) * 4
    return [*bounds, slice(start, None)]
