"""Writes what the sampler reads of each sample point, and reads its picks back."""

import bisect
import itertools
import math
import struct
from array import array
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray

from decoding.batch import Batch, Pick, SamplePoint
from decoding.model.eager.sampler import noise_keys
from decoding.model.gpu.host.shapes import StepLimits
from decoding.model.gpu.host.staging import Staging
from decoding.sampling import Logprobs, SamplingError


class Field(IntEnum):
    """The words of a sample point's record. A start counts words from the buffer's beginning; 0 means none."""

    FORCED_ID = 0  # -1 if the token is to be picked
    NUM_TOP = 1  # -1 if no logprobs are wanted
    MASK_START = 2
    BIAS_START = 3  # the token ids, and then as many floats
    NUM_BIASES = 4
    CONTEXT_START = 5
    NUM_PROMPT_TOKENS = 6
    NUM_CONTEXT_TOKENS = 7
    TOP_K = 8
    NOISE_KEYS = 9  # two words
    TOP_P = 11  # this and the rest are floats
    MIN_P_GAP = 12  # how far a scaled score may lie behind the best
    REPETITION_PENALTY = 13
    FREQUENCY_PENALTY = 14
    PRESENCE_PENALTY = 15
    TEMPERATURE = 16  # 0 if greedy
    REPORTS_OVERRULE = 17  # 1 or 0


_RECORD = struct.Struct("=9i2I7f")
RECORD_WORDS = _RECORD.size // 4
_SKIPPED = _RECORD.pack(0, -1, *[0] * (RECORD_WORDS - 2))

# A result is the token id, its logprob, the likeliest ids, their logprobs, and the wanted id or -1.
MAX_TOP_LOGPROBS = 20
RESULT_WORDS = 3 + 2 * MAX_TOP_LOGPROBS
# In place of a token id.
NOT_FINITE, NOTHING_ALLOWED = -1, -2


class DevicePicks:
    def __init__(
        self, results: NDArray[np.int32], sample_points: list[SamplePoint], errors: dict[int, Exception]
    ) -> None:
        self._results = results
        self._token_ids = results[:, 0].tolist()
        self._wanted_ids = results[:, -1].tolist()
        self._sample_points = sample_points
        self._errors = errors

    def __getitem__(self, index: int) -> Pick:
        if index in self._errors:
            raise self._errors[index]
        token_id, point = self._token_ids[index], self._sample_points[index]
        num_top = point.sampling.num_top_logprobs
        wanted_id = self._wanted_ids[index] if point.reports_overrule and self._wanted_ids[index] >= 0 else None
        if token_id == NOTHING_ALLOWED:
            raise SamplingError(SamplingError.NOTHING_ALLOWED)
        if token_id == NOT_FINITE:
            raise SamplingError(SamplingError.NOT_FINITE)
        if num_top is None:
            return Pick(token_id, None, wanted_id)
        words = self._results[index]
        floats = words.view(np.float32).tolist()
        top = zip(words[2 : 2 + num_top].tolist(), floats[2 + MAX_TOP_LOGPROBS :], strict=False)
        return Pick(token_id, Logprobs(floats[1], list(top)), wanted_id)


class SamplerBuffers:
    """`inputs` holds a record for each sample point, and behind them the masks, biases and contexts."""

    def __init__(self, limits: StepLimits, device: torch.device) -> None:
        self._num_tokens = limits.num_tokens
        self._mask_words = -(-limits.num_tokens // 32)
        # No graph holds the address of this buffer, so it can grow when long contexts need more.
        self.inputs = Staging(limits.max_step_tokens * (RECORD_WORDS + self._mask_words), device)
        self.results = Staging(limits.max_step_tokens * RESULT_WORDS, device)
        self.num_words = 0
        self.num_points = 0
        self.wants_logprobs = False
        self.reports_overrules = False
        self._bytes = self.inputs.on_host.data.cast("B")
        self._errors: dict[int, Exception] = {}
        # What the sample points of one segment have in common is written once. By segment: (start, length).
        self._contexts: dict[int, tuple[int, int]] = {}
        self._biases: dict[tuple[int, frozenset[int]], tuple[int, int]] = {}

    def write(self, batch: Batch) -> None:
        """Builds the masks, which is the costly part: call it while the forward pass runs."""
        self.num_points = len(batch.sample_points)
        self.num_words = self.num_points * RECORD_WORDS
        self.wants_logprobs = any(point.sampling.num_top_logprobs is not None for point in batch.sample_points)
        self.reports_overrules = any(point.reports_overrule for point in batch.sample_points)
        self._errors, self._contexts, self._biases = {}, {}, {}
        stops = list(itertools.accumulate(len(segment.token_ids) for segment in batch.segments))
        # Backwards, as the context of a segment's last sample point begins with those of the others.
        for index in reversed(range(self.num_points)):
            point = batch.sample_points[index]
            try:
                record = self._record(point, bisect.bisect(stops, point.row))
            except Exception as error:  # it matters only if the pick is read, and a draft's may never be
                self._errors[index], record = error, _SKIPPED
            self._bytes[index * _RECORD.size : (index + 1) * _RECORD.size] = record

    def read(self, batch: Batch) -> DevicePicks:
        results = self.results.on_host[: self.num_points * RESULT_WORDS].reshape(-1, RESULT_WORDS)
        return DevicePicks(results.copy(), batch.sample_points, self._errors)

    def _record(self, point: SamplePoint, segment_index: int) -> bytes:
        sampling = point.sampling
        num_top = -1 if sampling.num_top_logprobs is None else sampling.num_top_logprobs
        if num_top > min(MAX_TOP_LOGPROBS, self._num_tokens):
            raise ValueError(f"at most {MAX_TOP_LOGPROBS} top logprobs can be reported")
        is_greedy = sampling.is_greedy
        temperature = 0.0 if is_greedy else sampling.temperature
        if point.forced_id is not None:
            return _RECORD.pack(
                point.forced_id, num_top, *[0] * (RECORD_WORDS - 4), temperature, point.reports_overrule
            )
        return _RECORD.pack(
            -1,
            num_top,
            0 if point.allowed is None or point.may_skip_mask else self._add_mask(point.allowed.mask()),
            *(self._add_bias(point, segment_index) if sampling.logit_bias or point.banned_ids else (0, 0)),
            *(self._add_context(point, segment_index) if sampling.has_penalties else (0, 0, 0)),
            min(sampling.top_k, self._num_tokens),
            *((0, 0) if is_greedy else noise_keys(sampling.seed, point.reply_index)),
            sampling.top_p,
            -math.log(sampling.min_p) if sampling.min_p else math.inf,
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
            temperature,
            point.reports_overrule,
        )

    def _add_mask(self, mask: bytes) -> int:
        return self._add(mask.ljust(self._mask_words * 4, b"\0"))

    def _add_bias(self, point: SamplePoint, segment_index: int) -> tuple[int, int]:
        key = (segment_index, frozenset(point.banned_ids))
        if key not in self._biases:
            bias = {**point.sampling.logit_bias, **dict.fromkeys(point.banned_ids, -math.inf)}
            if not 0 <= min(bias) <= max(bias) < self._num_tokens:
                raise ValueError("a biased token id is one that the model lacks")
            start = self._add(array("i", bias).tobytes() + array("f", bias.values()).tobytes())
            self._biases[key] = start, len(bias)
        return self._biases[key]

    def _add_context(self, point: SamplePoint, segment_index: int) -> tuple[int, int, int]:
        length = len(point.context_ids)
        start, num_written = self._contexts.get(segment_index, (0, 0))
        if num_written < length:
            start = self._add(struct.pack(f"={length}i", *point.context_ids))
            self._contexts[segment_index] = start, length
        return start, length - point.reply_index, length

    def _add(self, data: bytes) -> int:
        start = self.num_words
        stop = start + -(-len(data) // 4)
        if stop > len(self.inputs.on_host):
            larger = Staging(2 * stop, self.inputs.on_device.device)
            larger.on_host[:start] = self.inputs.on_host[:start]
            self.inputs, self._bytes = larger, larger.on_host.data.cast("B")
        self._bytes[start * 4 : start * 4 + len(data)] = data
        self.num_words = stop
        return start
