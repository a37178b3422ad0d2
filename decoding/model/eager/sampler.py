"""Picks tokens on the host, and only for the sample points that are read: a rejected draft costs nothing here."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from decoding.batch import Pick, SamplePoint
from decoding.sampling import Logprobs, Sampling, SamplingError

Floats = NDArray[np.float32]
Bools = NDArray[np.bool_]
Ids = NDArray[np.intp]

# Gumbel noise from 23 random bits lies between -2.9 and 16.7: a token further behind can never win.
_NOISE_RANGE = 20.0


class HostPicks:
    def __init__(self, logits: Floats, sample_points: list[SamplePoint]) -> None:
        self._logits = logits  # [sample points, tokens]
        self._sample_points = sample_points

    def __getitem__(self, index: int) -> Pick:
        logits, point = self._logits[index], self._sample_points[index]
        is_allowed = cache(partial(_allowed_tokens, point, len(logits)))
        token_id = _pick(logits, point, is_allowed) if point.forced_id is None else point.forced_id
        num_top = point.sampling.num_top_logprobs
        logprobs = None if num_top is None else _logprobs(logits, token_id, num_top)
        return Pick(token_id, logprobs, _wanted(logits, point, is_allowed) if point.reports_overrule else None)


def noise_keys(seed: int, reply_index: int) -> tuple[int, int]:
    """Two 32-bit keys that fix one position's noise: a step of SplitMix64."""
    state = seed
    for addend in (1, reply_index + 1):
        state = (state + addend * 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return state >> 32, state % 2**32


def _allowed_tokens(point: SamplePoint, num_tokens: int) -> Bools:
    if point.allowed is None:
        return np.arange(num_tokens) == point.forced_id
    return np.unpackbits(np.frombuffer(point.allowed.mask(), np.uint8), count=num_tokens, bitorder="little").view(
        np.bool_
    )


def _wanted(logits: Floats, point: SamplePoint, is_allowed: Callable[[], Bools]) -> int | None:
    """See `Pick.wanted_id`. Mostly the top token alone decides, and then no mask is built."""
    if point.allowed is None and point.forced_id is None:
        return None
    top = int(logits.argmax())
    is_top_allowed = top == point.forced_id if point.allowed is None else point.allowed.allows(top)
    if point.sampling.is_greedy:
        return None if is_top_allowed else top
    weights = np.exp((logits - logits[top]) / np.float32(min(point.sampling.temperature, 1)))
    half = weights.sum() / 2
    if (is_top_allowed and half <= 1) or not weights.sum(where=~is_allowed()) > half:
        return None
    return int(np.where(is_allowed(), -np.inf, logits).argmax())


def _pick(logits: Floats, point: SamplePoint, is_allowed: Callable[[], Bools]) -> int:
    scores, sampling = _adjusted(logits, point), point.sampling
    best = int(scores.argmax())  # NaN counts as the largest
    if not math.isfinite(scores[best]):
        raise SamplingError(SamplingError.NOT_FINITE)
    if point.allowed is not None and not (sampling.is_greedy and point.allowed.allows(best)):
        scores = np.where(is_allowed(), scores, np.float32(-np.inf))
        best = int(scores.argmax())
        if scores[best] == -np.inf:
            raise SamplingError(SamplingError.NOTHING_ALLOWED)
    if sampling.is_greedy:
        return best
    token_ids = np.flatnonzero(scores >= scores[best] - _NOISE_RANGE * sampling.temperature)
    scaled = (scores[token_ids] - scores[best]) / np.float32(sampling.temperature)
    kept = scaled >= _cutoff(scaled, sampling)
    token_ids = token_ids[kept]
    # Gumbel-max, not a walk along the cumulative sum: there, rounding in any logit shifts every later token.
    return int(token_ids[(scaled[kept] + _noise(token_ids, sampling.seed, point.reply_index)).argmax()])


def _adjusted(logits: Floats, point: SamplePoint) -> Floats:
    sampling = point.sampling
    if not (sampling.logit_bias or sampling.has_penalties or point.banned_ids):
        return logits
    scores = logits.copy()
    scores[list(sampling.logit_bias)] += np.fromiter(sampling.logit_bias.values(), np.float32)
    if sampling.has_penalties:
        context = np.asarray(point.context_ids)
        seen, penalty = scores[context], sampling.repetition_penalty
        scores[context] = np.where(seen < 0, seen * penalty, seen / penalty)
        used, counts = np.unique(context[len(context) - point.reply_index :], return_counts=True)
        scores[used] -= counts * sampling.frequency_penalty + sampling.presence_penalty
    scores[list(point.banned_ids)] = -np.inf
    return scores


def _cutoff(scaled: Floats, sampling: Sampling) -> float:
    """The lowest score that top_k, top_p and min_p keep, where the best is 0. Ties stay together."""
    cutoff = -math.inf
    if 0 < sampling.top_k < len(scaled):
        cutoff = float(np.partition(scaled, -sampling.top_k)[-sampling.top_k])
    if sampling.top_p < 1:
        ranked = np.sort(scaled[scaled >= cutoff])[::-1]
        mass = np.cumsum(np.exp(ranked), dtype=np.float64)
        cutoff = float(ranked[np.searchsorted(mass, sampling.top_p * mass[-1])])
    return max(cutoff, math.log(sampling.min_p)) if sampling.min_p else cutoff


def _noise(token_ids: Ids, seed: int, reply_index: int) -> Floats:
    """A hash of seed, position and token, so that no generator's state ties a draw to other draws."""
    bits = token_ids.astype(np.uint32)
    for key in noise_keys(seed, reply_index):  # two rounds of MurmurHash3's finalizer
        bits ^= key
        bits = (bits ^ bits >> 16) * 0x85EBCA6B
        bits = (bits ^ bits >> 13) * 0xC2B2AE35
        bits ^= bits >> 16
    uniform = ((bits >> 9).astype(np.float32) + 0.5) / 2**23
    return -np.log(-np.log(uniform))


def _logprobs(logits: Floats, token_id: int, num_top: int) -> Logprobs:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    if math.isnan(logprobs[token_id]):
        raise SamplingError(SamplingError.NOT_FINITE)
    top_ids = np.argpartition(logprobs, -num_top)[-num_top:].tolist() if num_top else []
    top = sorted(((i, float(logprobs[i])) for i in top_ids), key=lambda entry: (-entry[1], entry[0]))
    return Logprobs(float(logprobs[token_id]), top)
