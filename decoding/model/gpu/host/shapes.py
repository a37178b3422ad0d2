"""The few sizes that steps are padded to. Each has a CUDA graph of its own."""

from dataclasses import dataclass
from typing import NamedTuple

PAGE_SIZE = 16
# Up to here the LM head is bound by reading its weights, so padding rows cost nothing.
_FEW_LOGIT_ROWS = 128
# Bounds the attention's partial results: rows of a step times parts of a row.
_MAX_ROW_PARTS = 4096
_MAX_PARTS = 32


class StepShape(NamedTuple):
    num_rows: int
    num_logit_rows: int

    @property
    def max_parts(self) -> int:
        """For split-KV attention, the most parts that one row's keys are cut into: a power of two."""
        return min(max(_MAX_ROW_PARTS >> (self.num_rows - 1).bit_length(), 2), _MAX_PARTS)


@dataclass(frozen=True)
class StepLimits:
    """The sizes that a step's buffers are made for. The defaults suit Llama-3.1-8B on an H100."""

    num_tokens: int  # the tokenizer's length: logits past it are padding
    max_length: int
    max_step_tokens: int = 2048
    max_num_seqs: int = 64
    tile_tokens: int = 16  # query tokens that one program of the attention kernel takes
    num_wanted_tiles: int = 33  # with fewer, part of the GPU would idle

    def shape_for(self, num_rows: int, num_points: int) -> StepShape:
        if num_rows > self.max_step_tokens:
            raise ValueError(f"a step has {num_rows} tokens, but the buffers hold {self.max_step_tokens}")
        power = 1 << (num_rows - 1).bit_length()
        # Powers of two up to 16, then multiples of 16, then four sizes to each doubling.
        unit = max(min(power, 16), power // 8)
        padded = min(-(-num_rows // unit) * unit, self.max_step_tokens)
        return StepShape(padded, min(padded, _FEW_LOGIT_ROWS) if num_points <= _FEW_LOGIT_ROWS else padded)

    def all_shapes(self) -> list[StepShape]:
        """Largest first, so that the others reuse the memory that it has allocated."""
        sizes = range(1, self.max_step_tokens + 1)
        return sorted({self.shape_for(n, num_points) for n in sizes for num_points in (0, n)}, reverse=True)

    def max_tiles(self, shape: StepShape) -> int:
        """A row is in two spans at most, a span may end in a part-filled tile, and splitting adds the rest."""
        num_segments = min(shape.num_rows, self.max_num_seqs)
        return 2 * (shape.num_rows // self.tile_tokens) + num_segments * 3 // 2 + self.num_wanted_tiles
