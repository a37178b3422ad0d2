"""A decoder layer as eight kernel launches, and the runner for a model made of such layers."""

from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from decoding.batch import Segment
from decoding.model.cpu.attention import attend
from decoding.model.cpu.launch import run
from decoding.model.cpu.matmul import ADD, GATE, STORE, PackedLinear, Rows
from decoding.model.cpu.norm_rope import PAGE_SIZE, norm, spread_heads
from decoding.model.cpu.tiles import TILE_ROWS
from decoding.model.eager.runner import EagerRunner
from decoding.model.layers.fused import DenseLayer, FusedNorm
from decoding.model.layers.kv_cache import LayerShape, find_slots

_NO_WINDOW = 2**40


class KernelLayer(nn.Module):
    def __init__(self, layer: DenseLayer, pack: type[PackedLinear]) -> None:
        super().__init__()
        attention, mlp = layer.attention, layer.mlp
        self.shape = LayerShape(
            attention.layer, attention.num_heads, attention.num_kv_heads, attention.head_dim, torch.bfloat16
        )
        self.widths = attention.o_proj.out_features, attention.qkv_proj.out_features, mlp.down_proj.in_features
        # In tuples, as attribute lookup on an nn.Module is slow.
        self._linears = (
            pack(attention.qkv_proj),
            pack(attention.o_proj),
            pack(mlp.gate_up_proj, is_gated=True),
            pack(mlp.down_proj),
        )
        norms = layer.attention_norm, layer.mlp_norm, attention.q_norm, attention.k_norm
        self._gains = [norm.weight.float() for norm in norms if isinstance(norm, FusedNorm)]
        self._gain_addresses = [*(gain.data_ptr() for gain in self._gains), 0, 0][:4]
        self._epsilon = layer.attention_norm.epsilon
        self._scale = layer.residual_scale

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor] | None, step: "KernelStep", **_: Any
    ) -> Tensor:
        """hidden_states: contiguous fp32 [1, tokens, width], updated in place.

        Each layer only queues its launches, and the last one runs them all: reading weights flushes the processor's
        caches, so Python between two kernels would run several times as slowly.
        """
        assert hidden_states.is_contiguous() and all(x.is_contiguous() for x in position_embeddings or ())
        to_heads, from_heads, to_gated, from_gated = self._linears
        attention_gain, mlp_gain, query_gain, key_gain = self._gain_addresses
        layer, num_heads, num_kv_heads, dim, _dtype = self.shape
        hidden, width, group = hidden_states.data_ptr(), self.widths[0], num_heads // num_kv_heads
        normed, heads, mixed, gated = step.normed, step.heads, step.mixed, step.gated
        cos, sin = (0, 0) if position_embeddings is None else (x.data_ptr() for x in position_embeddings)
        pool, queries, num_tokens = step.pools[layer.index], step.queries.data_ptr(), normed.num_rows

        step.launches += [
            norm(hidden, attention_gain, num_tokens, width, normed.address, normed.stride, self._epsilon),
            to_heads.multiply(normed, heads.address, heads.stride, STORE),
            spread_heads(
                heads.address, heads.stride, num_tokens, group, num_kv_heads, dim, query_gain, key_gain, cos, sin,
                step.slots_address, queries, *pool, self._epsilon,
            ),
            attend(
                queries, num_tokens * group, group, num_kv_heads, dim, layer.window or _NO_WINDOW, *pool, *step.plan,
                mixed.address, mixed.stride, layer.scale,
            ),
            from_heads.multiply(mixed, hidden, 4 * width, ADD, self._scale),
            norm(hidden, mlp_gain, num_tokens, width, normed.address, normed.stride, self._epsilon),
            to_gated.multiply(normed, gated.address, gated.stride, GATE),
            from_gated.multiply(gated, hidden, 4 * width, ADD, self._scale),
        ]  # fmt: skip
        if layer.index == len(step.pools) - 1:
            run(step.launches)
        return hidden_states


class KernelStep:
    """One step's buffers and plan, for all layers."""

    def __init__(self, layer: KernelLayer, pools: dict[int, tuple[int, int]], segments: list[Segment]) -> None:
        _, num_heads, num_kv_heads, dim, dtype = layer.shape
        self.pools = pools  # each layer's address and number of pages
        self.launches: list[bytes] = []
        positions, self._tiles, self._tables = array("q"), array("q"), array("i")
        group, longest = num_heads // num_kv_heads, 0
        for segment in segments:
            first_row, num_rows = len(positions) * group, len(segment.token_ids) * group
            stop, table_start = segment.start + len(segment.token_ids), len(self._tables) * PAGE_SIZE
            positions.extend(range(table_start + segment.start, table_start + stop))
            for row in range(0, num_rows, TILE_ROWS):
                count = min(num_rows - row, TILE_ROWS)
                self._tiles.extend((first_row + row, count, segment.start * group + row, len(self._tables)))
            self._tables.extend(segment.page_ids)
            longest = max(longest, stop)
        self._slots = find_slots(np.asarray(self._tables), np.asarray(positions), PAGE_SIZE)
        self.slots_address = self._slots.ctypes.data
        num_tokens, (width, heads_width, gated_width) = len(positions), layer.widths
        self.normed, self.heads = Rows(num_tokens, width), Rows(num_tokens, heads_width, torch.float32)
        self.mixed, self.gated = Rows(num_tokens, num_heads * dim), Rows(num_tokens, gated_width)
        self.queries = torch.empty(num_tokens * num_heads + TILE_ROWS, dim, dtype=dtype)
        # Room for whole pairs of pages and a row's sum, in an odd number of cache lines.
        self._scores = torch.empty(torch.get_num_threads(), TILE_ROWS, (longest // 32 * 2 + 5) * PAGE_SIZE)
        tiles, tables = self._tiles.buffer_info()[0], self._tables.buffer_info()[0]
        self.plan = tiles, len(self._tiles) // 4, tables, self._scores.data_ptr(), 4 * self._scores.stride(1)


class KernelRunner(EagerRunner):
    page_size = PAGE_SIZE

    def find_layers(self) -> list[LayerShape]:
        self._layers = [module for module in self.model.modules() if isinstance(module, KernelLayer)]
        return [layer.shape for layer in self._layers]

    def new_step(self, segments: list[Segment]) -> Any:
        pools = {index: (pool.data_ptr(), self.num_pages) for index, pool in self.pools.items()}
        return KernelStep(self._layers[0], pools, segments)
