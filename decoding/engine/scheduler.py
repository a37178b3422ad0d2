"""Decides which sequences a step computes, and how many tokens of each."""

from collections import deque

from decoding.engine.pages import PagePool, PageTable
from decoding.engine.sequence import Sequence

# Pages are taken ahead of need, in growing amounts, so that a reply lies in few runs of adjacent pages.
_MIN_SPARE_TOKENS = 96
# A conversation's next prompt may leave out the last tokens of this one, such as an opened reasoning block.
_UNSTABLE_TOKENS = 12
# A prefill of more steps than this shares them with new requests.
_LONG_PROMPT_STEPS = 2
# At about this position, a token's attention costs as much as the rest of its work.
_COSTLY_POSITION = 4096


class Scheduler:
    """First come, first served, with chunked prefill. When pages run out, the newest sequence is preempted:
    it loses its pages, and is recomputed later.
    """

    def __init__(self, pool: PagePool, max_num_seqs: int, max_step_tokens: int) -> None:
        self._pool = pool
        self._max_num_seqs = max_num_seqs
        self._max_step_tokens = max_step_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.num_preemptions = 0
        self._isolated: dict[Sequence, int] = {}  # with the number of tokens that each had when its step failed

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def isolate(self, sequences: list[Sequence]) -> None:
        """After a step has failed, compute each of its sequences again in steps of its own, to find the cause."""
        for sequence in reversed(sequences):
            self._preempt(sequence)
            self._isolated[sequence] = len(sequence.token_ids)

    def remove(self, sequence: Sequence) -> None:
        self._isolated.pop(sequence, None)
        if sequence in self.running:
            self.running.remove(sequence)
            self._pool.shrink(sequence.table, 0)
        else:
            self.waiting.remove(sequence)

    def can_plan_ahead(self) -> bool:
        """Whether a step can be scheduled while another is in flight. Preemption and isolation wait for that one."""
        return not self._isolated and all(map(self._reserve, self.running))

    def schedule(self, max_num_seqs: int, num_tokens_taken: int = 0) -> list[tuple[Sequence, int]]:
        """Each sequence of the next step, with the position up to which its known tokens are computed."""
        self._make_room()
        budget = self._max_step_tokens - num_tokens_taken
        planned: list[tuple[Sequence, int]] = []
        # Fewest tokens first, so that a long prefill does not stall the sequences that decode.
        ready = [s for s in self.running if not s.num_steps_in_flight and s.num_needed > s.num_computed]
        queue = deque(sorted(ready, key=lambda s: s.num_needed - s.num_computed))
        self._isolated = {s: length for s, length in self._isolated.items() if len(s.token_ids) == length}
        if self._isolated:
            queue = deque(s for s in queue if s in self._isolated)
        while (
            budget
            and len(planned) < max_num_seqs
            and not (planned and self._isolated)
            and (sequence := queue.popleft() if queue else self._admit(planned))
        ):
            stop = self._stop(sequence, budget, is_first=budget == self._max_step_tokens, is_last=not queue)
            budget -= stop - sequence.num_computed
            planned.append((sequence, stop))
            # Published before they are computed, so that requests which arrive together share one prefill.
            # Not the last token: it is computed again if its pick is refused.
            self._pool.publish(sequence.table, sequence.token_ids, min(stop, len(sequence.token_ids) - 1))
        if not planned:  # the isolated sequences get no pages until the others have run
            self._isolated.clear()
        return planned

    def snapshot_positions(self, sequence: Sequence) -> tuple[int, ...]:
        """Where to save the recurrent state: at the end of the prefix cache's hit, as other prompts are likely to
        branch off there too, and near the prompt's end, where the conversation's next turn goes on.
        """
        if not self._pool.needs_snapshots:
            return ()
        stable = sequence.num_prompt_tokens - _UNSTABLE_TOKENS
        return sequence.table.num_shared_tokens, stable - stable % self._pool.page_size

    def _stop(self, sequence: Sequence, budget: int, is_first: bool, is_last: bool) -> int:
        """Where the sequence's chunk ends, in a step that has `budget` tokens left."""
        start = sequence.num_computed
        is_long = sequence.num_needed - start > _LONG_PROMPT_STEPS * self._max_step_tokens
        # A long prefill leaves half of the step to a waiting request, unless that shares its prefix.
        share = -(-budget // 2) if is_long and is_last and self._may_overtake(sequence) else budget
        if not is_first and start > _COSTLY_POSITION:  # keeps the step's time level as the context grows
            share = min(share, -(-self._max_step_tokens * _COSTLY_POSITION // start))
        snapshots = [at for at in self.snapshot_positions(sequence) if at > start]
        return min(sequence.num_needed, start + share, *snapshots)

    def _make_room(self) -> None:
        index = 0
        while index < len(self.running):
            if self._reserve(self.running[index]):
                index += 1
            elif not self._take_back_spare_pages():
                self._preempt(self.running[-1])

    def _reserve(self, sequence: Sequence) -> bool:
        length = len(sequence.token_ids)
        if self._pool.capacity(sequence.table) < length + _MIN_SPARE_TOKENS // 2:
            spare = max(_MIN_SPARE_TOKENS, length - sequence.num_prompt_tokens)
            self._pool.grow(sequence.table, min(length + spare, sequence.max_length))
        return self._pool.grow(sequence.table, length)

    def _take_back_spare_pages(self) -> bool:
        before = self._pool.num_available
        for sequence in self.running:
            self._pool.shrink(sequence.table, len(sequence.token_ids))
        return self._pool.num_available > before

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.table, sequence.num_computed, sequence.num_steps_in_flight = PageTable(), 0, 0
        self.waiting.appendleft(sequence)
        self.num_preemptions += 1

    def _may_overtake(self, running: Sequence) -> bool:
        """Whether the first waiting sequence fits, and would reuse nothing that this prefill has yet to compute."""
        if not self.waiting or len(self.running) >= self._max_num_seqs:
            return False
        start, size = running.table.num_published * self._pool.page_size, self._pool.page_size
        newcomer, ahead = self.waiting[0], slice(start, start + size)
        has_room = len(newcomer.token_ids) <= self._pool.num_available * size
        return has_room and newcomer.token_ids[ahead] != running.token_ids[ahead]

    def _admit(self, planned: list[tuple[Sequence, int]]) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._max_num_seqs:
            return None
        if any(stop < other.num_needed and not self._may_overtake(other) for other, stop in planned):
            return None
        sequence = self.waiting[0]
        # The token before the first unreported one is always computed, for its logits.
        table = self._pool.open(sequence.token_ids, sequence.num_reported - 1, sequence.job.cache_scope)
        if table is None:
            return None
        sequence.table, sequence.num_computed = table, table.num_published * self._pool.page_size
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(sequence.num_computed, sequence.num_prompt_tokens)
        self._reserve(sequence)
        self.running.append(self.waiting.popleft())
        return sequence
