"""Picks tokens on the device, one program for each sample point. Its twin is `decoding.model.eager.sampler`.

Nothing is sorted: the tokens near enough to the best are gathered, and the cutoffs of top_k and top_p
are found among them by bisection. The threads of a program hand data to each other through scratch
memory, with a barrier between each writing and its reading.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from decoding.model.eager.sampler import _NOISE_RANGE
from decoding.model.gpu.host import sampler_inputs
from decoding.model.gpu.host.sampler_inputs import Field, SamplerBuffers
from decoding.model.gpu.host.shapes import StepLimits

# Sample points in one launch: about one for each multiprocessor. It bounds the scratch memory.
_MAX_PROGRAMS = 128

_FORCED_ID = tl.constexpr(Field.FORCED_ID.value)
_NUM_TOP = tl.constexpr(Field.NUM_TOP.value)
_MASK_START = tl.constexpr(Field.MASK_START.value)
_BIAS_START = tl.constexpr(Field.BIAS_START.value)
_NUM_BIASES = tl.constexpr(Field.NUM_BIASES.value)
_CONTEXT_START = tl.constexpr(Field.CONTEXT_START.value)
_NUM_PROMPT_TOKENS = tl.constexpr(Field.NUM_PROMPT_TOKENS.value)
_NUM_CONTEXT_TOKENS = tl.constexpr(Field.NUM_CONTEXT_TOKENS.value)
_TOP_K = tl.constexpr(Field.TOP_K.value)
_NOISE_KEYS = tl.constexpr(Field.NOISE_KEYS.value)
_TEMPERATURE = tl.constexpr(Field.TEMPERATURE.value)
_TOP_P = tl.constexpr(Field.TOP_P.value)
_MIN_P_GAP = tl.constexpr(Field.MIN_P_GAP.value)
_REPETITION_PENALTY = tl.constexpr(Field.REPETITION_PENALTY.value)
_FREQUENCY_PENALTY = tl.constexpr(Field.FREQUENCY_PENALTY.value)
_PRESENCE_PENALTY = tl.constexpr(Field.PRESENCE_PENALTY.value)
_REPORTS_OVERRULE = tl.constexpr(Field.REPORTS_OVERRULE.value)
_RECORD_WORDS = tl.constexpr(sampler_inputs.RECORD_WORDS)
_RESULT_WORDS = tl.constexpr(sampler_inputs.RESULT_WORDS)
_MAX_TOP = tl.constexpr(sampler_inputs.MAX_TOP_LOGPROBS)
_NOT_FINITE = tl.constexpr(sampler_inputs.NOT_FINITE)
_NOTHING_ALLOWED = tl.constexpr(sampler_inputs.NOTHING_ALLOWED)
_MAX_GAP = tl.constexpr(_NOISE_RANGE)
_NO_ID = tl.constexpr(2**31 - 1)


class DeviceSampler:
    def __init__(self, limits: StepLimits, dtype: torch.dtype, device: torch.device) -> None:
        num_tokens = limits.num_tokens
        # Rows are padded for wide loads. What lies in the padding never counts.
        width = triton.cdiv(num_tokens, 32) * 32
        self._logits = torch.zeros(limits.max_step_tokens, width, dtype=dtype, device=device)
        self.logits: Tensor = self._logits[:, :num_tokens]  # row i belongs to sample point i
        scratch = (min(_MAX_PROGRAMS, limits.max_step_tokens), width)
        self._scratch = [
            torch.empty(scratch, dtype=t, device=device) for t in (torch.float32, torch.float32, torch.int32)
        ]
        block = min(triton.next_power_of_2(width), 4096)
        self._sizes = {"TOKENS": num_tokens, "WIDTH": width, "BLOCK": block, "num_warps": max(block // 256, 1)}

    def start(self, buffers: SamplerBuffers) -> None:
        """Queue the upload, the kernels and the download. Nothing here waits for the device."""
        num_points = buffers.num_points
        if not num_points:
            return
        buffers.inputs.upload(buffers.num_words)
        tensors = (self._logits, buffers.inputs.on_device, buffers.results.on_device)
        # One stage: loads that were moved ahead could pass a barrier.
        for first in range(0, num_points, _MAX_PROGRAMS):
            grid = (min(num_points - first, _MAX_PROGRAMS),)
            _pick[grid](*tensors, *self._scratch, first, num_stages=1, **self._sizes)
        if buffers.wants_logprobs:
            _logprobs[(num_points,)](*tensors, num_stages=1, **self._sizes)
        if buffers.reports_overrules:
            _wanted[(num_points,)](*tensors, num_stages=1, **self._sizes)
        buffers.results.download(num_points * sampler_inputs.RESULT_WORDS)


@triton.jit(do_not_specialize=["first_point"])
def _pick(
    all_logits: tl.tensor,
    words: tl.tensor,
    results: tl.tensor,
    all_scores: tl.tensor,
    all_floats: tl.tensor,
    all_ints: tl.tensor,
    first_point: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`floats` and `ints` hold each token's bias and uses at first, and later the candidates' gaps and ids."""
    index = first_point + tl.program_id(0)
    record = words + index * _RECORD_WORDS
    token_id = tl.load(record + _FORCED_ID)
    if token_id < 0:
        logits = all_logits + index.to(tl.int64) * WIDTH
        offset = tl.program_id(0) * WIDTH
        scores, floats, ints = all_scores + offset, all_floats + offset, all_ints + offset
        is_adjusted = tl.load(record + _NUM_BIASES) + tl.load(record + _NUM_CONTEXT_TOKENS) > 0
        if is_adjusted:
            _spread(words, record, floats, ints, WIDTH, BLOCK)
        best, token_id = _score(logits, words, record, is_adjusted, floats, ints, scores, TOKENS, WIDTH, BLOCK)
        if (token_id >= 0) & (_load_float(record + _TEMPERATURE) > 0):
            token_id = _draw(record, scores, best, floats, ints, WIDTH, BLOCK)
    tl.store(results + index * _RESULT_WORDS, token_id)


@triton.jit
def _spread(
    words: tl.tensor, record: tl.tensor, biases: tl.tensor, uses: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Give each token its bias and its uses: 1 if the prompt has it, plus 2 for each time in the reply."""
    lanes = tl.arange(0, BLOCK)
    for start in range(0, WIDTH, BLOCK):
        tl.store(biases + start + lanes, 0.0, start + lanes < WIDTH)
        tl.store(uses + start + lanes, 0, start + lanes < WIDTH)
    tl.debug_barrier()
    entries, num_biases = words + tl.load(record + _BIAS_START), tl.load(record + _NUM_BIASES)
    for start in range(0, num_biases, BLOCK):
        exists = start + lanes < num_biases
        bias = tl.load(entries + num_biases + start + lanes, exists, other=0).to(tl.float32, bitcast=True)
        tl.store(biases + tl.load(entries + start + lanes, exists, other=0), bias, exists)
    context = words + tl.load(record + _CONTEXT_START)
    num_prompt_tokens, length = tl.load(record + _NUM_PROMPT_TOKENS), tl.load(record + _NUM_CONTEXT_TOKENS)
    for start in range(0, num_prompt_tokens, BLOCK):
        exists = start + lanes < num_prompt_tokens
        tl.store(uses + tl.load(context + start + lanes, exists, other=0), 1, exists)
    tl.debug_barrier()
    for start in range(num_prompt_tokens, length, BLOCK):
        exists = start + lanes < length
        tl.atomic_add(uses + tl.load(context + start + lanes, exists, other=0), 2, exists, sem="relaxed")
    tl.debug_barrier()


@triton.jit
def _score(
    logits: tl.tensor,
    words: tl.tensor,
    record: tl.tensor,
    is_adjusted: tl.tensor,
    biases: tl.tensor,
    all_uses: tl.tensor,
    scores: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Write the scores after bias, penalties and mask. Returns the best and its token id, or a failure's code."""
    repetition = _load_float(record + _REPETITION_PENALTY)
    frequency, presence = _load_float(record + _FREQUENCY_PENALTY), _load_float(record + _PRESENCE_PENALTY)
    best, best_ids = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    num_broken = tl.zeros([BLOCK], tl.int32)
    for start in range(0, WIDTH, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        score = tl.load(logits + ids, ids < WIDTH, other=0.0).to(tl.float32)
        if is_adjusted:
            score += tl.load(biases + ids, ids < WIDTH, other=0.0)
            uses = tl.load(all_uses + ids, ids < WIDTH, other=0)
            score = tl.where(uses > 0, tl.where(score < 0, score * repetition, score / repetition), score)
            score -= tl.where(uses > 1, (uses >> 1) * frequency + presence, 0.0)
        num_broken += tl.where((score < float("inf")) | (ids >= TOKENS), 0, 1)
        score = tl.where(_is_allowed(words, record, ids, TOKENS), score, float("-inf"))
        tl.store(scores + ids, score, ids < WIDTH)
        best, best_ids = _keep_better(best, best_ids, score, ids)
    top, token_id = _winner(best, best_ids)
    token_id = tl.where(top == float("-inf"), _NOTHING_ALLOWED, token_id)
    return top, tl.where(tl.sum(num_broken, 0) > 0, _NOT_FINITE, token_id)


@triton.jit
def _draw(
    record: tl.tensor,
    scores: tl.tensor,
    best_score: tl.tensor,
    gaps: tl.tensor,
    token_ids: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Gumbel-max among the tokens that the cutoffs keep. A gap is a score's lag behind the best, over temperature."""
    lanes = tl.arange(0, BLOCK)
    temperature = _load_float(record + _TEMPERATURE)
    tl.debug_barrier()
    count, widest = tl.zeros([], tl.int32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        gap = (best_score - tl.load(scores + start + lanes, start + lanes < WIDTH, other=float("-inf"))) / temperature
        is_near = gap <= _MAX_GAP
        places = count + tl.cumsum(is_near.to(tl.int32), 0) - 1
        tl.store(gaps + places, gap, is_near)
        tl.store(token_ids + places, start + lanes, is_near)
        count += tl.sum(is_near.to(tl.int32), 0)
        widest = tl.maximum(widest, tl.where(is_near, gap, 0.0))
    tl.debug_barrier()

    cutoff, top_k, top_p = tl.max(widest, 0), tl.load(record + _TOP_K), _load_float(record + _TOP_P)
    if (top_k > 0) & (top_k < count):
        cutoff = _bisect(gaps, count, cutoff, top_k.to(tl.float32), False, BLOCK)
    if top_p < 1:
        mass, _below, _above = _weigh(gaps, count, cutoff, True, BLOCK)
        cutoff = _bisect(gaps, count, cutoff, top_p * mass, True, BLOCK)
    cutoff = tl.minimum(cutoff, _load_float(record + _MIN_P_GAP))

    best, best_ids = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        gap = tl.load(gaps + start + lanes, start + lanes < count, other=float("inf"))
        ids = tl.load(token_ids + start + lanes, start + lanes < count, other=0)
        noisy = tl.where(gap <= cutoff, _noise(ids, record + _NOISE_KEYS) - gap, float("-inf"))
        best, best_ids = _keep_better(best, best_ids, noisy, ids)
    _top, token_id = _winner(best, best_ids)
    return token_id


@triton.jit
def _bisect(
    gaps: tl.tensor, count: tl.tensor, high: tl.tensor, target: tl.tensor, BY_MASS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The narrowest gap, up to `high`, within which the tokens weigh `target`.

    Both bounds are always gaps that some token has, so each round rules out at least one of them.
    """
    low = tl.zeros([], tl.float32)
    while low < high:
        middle = (low + high) * 0.5
        weight, below, above = _weigh(gaps, count, tl.where(middle < high, middle, low), BY_MASS, BLOCK)
        low, high = tl.where(weight >= target, low, above), tl.where(weight >= target, below, high)
    return high


@triton.jit
def _weigh(
    gaps: tl.tensor, count: tl.tensor, limit: tl.tensor, BY_MASS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number or the mass of the tokens within `limit`, and the nearest gap on each side of it."""
    weight, below = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], float("inf"), tl.float32)
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        gap = tl.load(gaps + places, places < count, other=float("inf"))
        weight += tl.where(gap <= limit, tl.exp(-gap) if BY_MASS else 1.0, 0.0)
        below = tl.maximum(below, tl.where(gap <= limit, gap, 0.0))
        above = tl.minimum(above, tl.where(gap <= limit, float("inf"), gap))
    return tl.sum(weight, 0), tl.max(below, 0), tl.min(above, 0)


@triton.jit
def _noise(token_ids: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """The host sampler's hash, bit for bit."""
    bits = token_ids.to(tl.uint32)
    for index in tl.static_range(2):
        bits ^= tl.load(keys + index).to(tl.uint32, bitcast=True)
        bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
        bits ^= bits >> 16
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * (1 / 2**23)))


@triton.jit
def _logprobs(
    all_logits: tl.tensor,
    words: tl.tensor,
    results: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The model's own logprobs of the picked token and the likeliest ones, in one pass for each of those."""
    index = tl.program_id(0)
    logits, result = all_logits + index.to(tl.int64) * WIDTH, results + index * _RESULT_WORDS
    num_top, token_id = tl.load(words + index * _RECORD_WORDS + _NUM_TOP), tl.load(result)
    if (num_top < 0) | (token_id < 0):
        return
    peak, peak_id = _next_best(logits, tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32), TOKENS, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, TOKENS, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        total += tl.exp(tl.load(logits + ids, ids < TOKENS, other=float("-inf")).to(tl.float32) - peak)
    log_total = tl.log(tl.sum(total, 0))
    chosen = tl.load(logits + token_id).to(tl.float32) - peak - log_total
    tl.debug_barrier()  # every thread has read the token id
    tl.store(result, tl.where(chosen == chosen, token_id, _NOT_FINITE))
    tl.store(result + 1, chosen.to(tl.int32, bitcast=True))
    logit, top_id = peak, peak_id
    for rank in range(num_top):
        if rank > 0:
            logit, top_id = _next_best(logits, logit, top_id, TOKENS, BLOCK)
        tl.store(result + 2 + rank, top_id)
        tl.store(result + 2 + _MAX_TOP + rank, (logit - peak - log_total).to(tl.int32, bitcast=True))


@triton.jit
def _wanted(
    all_logits: tl.tensor,
    words: tl.tensor,
    results: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """See `Pick.wanted_id`. One pass finds the top tokens; at a temperature, a second weighs both sides of the mask."""
    index = tl.program_id(0)
    logits, record = all_logits + index.to(tl.int64) * WIDTH, words + index * _RECORD_WORDS
    if tl.load(record + _REPORTS_OVERRULE) == 0:
        return
    best, best_ids = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    forbidden, forbidden_ids = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, TOKENS, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logit = tl.load(logits + ids, ids < TOKENS, other=float("-inf")).to(tl.float32)
        best, best_ids = _keep_better(best, best_ids, logit, ids)
        logit = tl.where(_is_allowed(words, record, ids, TOKENS), float("-inf"), logit)
        forbidden, forbidden_ids = _keep_better(forbidden, forbidden_ids, logit, ids)
    peak, top_id = _winner(best, best_ids)
    wanted_logit, wanted_id = _winner(forbidden, forbidden_ids)
    is_overruled = (wanted_logit == peak) & (wanted_id == top_id)
    temperature = tl.minimum(_load_float(record + _TEMPERATURE), 1.0)
    if temperature > 0:
        balance = tl.zeros([BLOCK], tl.float32)  # the forbidden tokens' weight less the allowed ones'
        for start in range(0, TOKENS, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            logit = tl.load(logits + ids, ids < TOKENS, other=float("-inf")).to(tl.float32)
            weight = tl.exp((logit - peak) / temperature)
            balance += tl.where(_is_allowed(words, record, ids, TOKENS), -weight, weight)
        is_overruled = tl.sum(balance, 0) > 0
    tl.store(results + (index + 1) * _RESULT_WORDS - 1, tl.where(is_overruled, wanted_id, -1))


@triton.jit
def _is_allowed(words: tl.tensor, record: tl.tensor, ids: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    mask_start, forced_id = tl.load(record + _MASK_START), tl.load(record + _FORCED_ID)
    bits = tl.load(words + mask_start + ids // 32, (ids < TOKENS) & (mask_start > 0), other=-1)
    return (((bits >> (ids % 32)) & 1) != 0) & (ids < TOKENS) & ((forced_id < 0) | (ids == forced_id))


@triton.jit
def _next_best(
    logits: tl.tensor, last: tl.tensor, last_id: tl.tensor, TOKENS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logit and id that follow these, in the order of falling logits and rising ids."""
    best, best_ids = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, TOKENS, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logit = tl.load(logits + ids, ids < TOKENS, other=float("-inf")).to(tl.float32)
        follows = (logit < last) | ((logit == last) & (ids > last_id))
        best, best_ids = _keep_better(best, best_ids, tl.where(follows, logit, float("-inf")), ids)
    return _winner(best, best_ids)


@triton.jit
def _keep_better(best: tl.tensor, best_ids: tl.tensor, new: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Lane by lane, so that threads meet only once, in `_winner`. NaN never counts as better."""
    return tl.where(new > best, new, best), tl.where(new > best, ids, best_ids)


@triton.jit
def _winner(best: tl.tensor, best_ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Among equals the lowest id wins, as on the host."""
    top = tl.max(best, 0)
    return top, tl.min(tl.where(best == top, best_ids, _NO_ID), 0)


@triton.jit
def _load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)
