"""The engine's step: schedule, draft, run the model, and verify the drafts."""

import contextlib
import logging
import time
from collections import deque
from dataclasses import dataclass, replace

from decoding.batch import Batch, DeviceLostError, Picks, Runner
from decoding.constraints.banned_texts import BannedTexts
from decoding.constraints.constraint import Constraint, GrammarError
from decoding.constraints.engines import MatcherCache
from decoding.engine.drafts.drafter import MAX_DRAFT_TOKENS, DraftPoint, draft
from decoding.engine.drafts.ngram_guesser import NgramGuesser
from decoding.engine.drafts.ngram_tables import NgramTables
from decoding.engine.drafts.step_cost import StepCost
from decoding.engine.grammar_memo import GrammarMemo
from decoding.engine.overlap import Overlap
from decoding.engine.pages import PagePool
from decoding.engine.scheduler import Scheduler
from decoding.engine.sequence import Sequence
from decoding.engine.sequence_step import SequenceStep
from decoding.engine.stats import EngineCounts, EngineStats
from decoding.job import Job, JobError, Output
from decoding.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# While steps overlap, a draft costs its sequence the next step. Below this hit rate, it is chained instead.
_MIN_HIT_RATE = 0.45


@dataclass(frozen=True)
class EngineSettings:
    max_num_seqs: int = 64
    max_step_tokens: int = 256
    uses_drafts: bool = True
    caches_prefixes: bool = True


@dataclass(slots=True)
class _StepInFlight:
    sequence_steps: list[SequenceStep]
    num_rows: int
    host_s: float


class Engine:
    """Belongs to one thread. A failure in one job ends that job alone, with an error in its output."""

    def __init__(self, runner: Runner, vocabulary: Vocabulary, settings: EngineSettings) -> None:
        self._runner = runner
        self._vocabulary = vocabulary
        self.settings = settings
        max_running, max_snapshots = settings.max_num_seqs, None
        if runner.max_states is not None:
            max_running = min(max_running, -(-runner.max_states // 2))
            max_snapshots = runner.max_states - max_running
        self.pool = PagePool(runner.num_pages, runner.page_size, settings.caches_prefixes, max_snapshots)
        self.scheduler = Scheduler(self.pool, max_running, settings.max_step_tokens)
        self.counts = EngineCounts()
        self.matchers = MatcherCache(vocabulary)
        self.max_length = runner.num_pages * runner.page_size
        self._tables = NgramTables(vocabulary)
        self._memo = GrammarMemo()
        self.cost = StepCost()
        self.overlap = Overlap()
        self._max_running = max_running
        self._in_flight: deque[_StepInFlight] = deque()
        # Work that nothing waits for is put off until the device is busy: learning, and freeing a step's matchers.
        self._learners: list[NgramGuesser] = []
        self._spent: object = None
        self._sequences: dict[int, Sequence] = {}
        self._guessers: dict[int, NgramGuesser] = {}
        self._outputs: list[Output] = []

    @property
    def has_work(self) -> bool:
        return bool(self._sequences or self._outputs or self._in_flight)

    def stats(self) -> EngineStats:
        scheduler, usage = self.scheduler, 1 - self.pool.num_available / self.pool.num_pages
        num_running, num_waiting = len(scheduler.running), len(scheduler.waiting)
        return EngineStats(num_running, num_waiting, usage, scheduler.num_preemptions, replace(self.counts))

    def matcher_for(self, job: Job, start: Constraint | None = None) -> Constraint:
        """Where the job's reply goes on, from the constraint's `start`. It can be slow. Any thread may call it."""
        assert job.constraint is not None
        matcher = start or self.matchers.get(job.constraint, job.cache_scope)
        matcher.consume(job.reply_ids)
        return BannedTexts(matcher, job.bans, self._vocabulary) if job.bans else matcher

    def add(self, job_id: int, job: Job, matcher: Constraint | None = None) -> None:
        """A caller that must not hold up the steps brings the result of `matcher_for`."""
        try:
            if matcher is None and job.constraint is not None:
                matcher = self.matcher_for(job)
            spec = job.constraint
            # Outlines' answers are lookups already, and a costly grammar's jumps depend on more than the tokens so far.
            if matcher and spec and spec.engine == "llguidance" and not (spec.is_costly or job.reply_ids or job.bans):
                matcher = self._memo.wrap((job.cache_scope, spec.digest), matcher)
            if not job.prompt_ids or not 0 < job.max_tokens <= self.max_length - len(job.prompt_ids):
                raise ValueError(f"a job needs a prompt and a reply that fit in {self.max_length} tokens")
            sequence = self._sequences[job_id] = Sequence(job_id, job, matcher, self._vocabulary)
        except Exception as error:
            self.fail(job_id, error)
            return
        self.scheduler.add(sequence)
        self._deliver(sequence.report())

    def cancel(self, job_id: int) -> None:
        """Does nothing if the job has already ended."""
        self._guessers.pop(job_id, None)
        if sequence := self._sequences.pop(job_id, None):
            self.scheduler.remove(sequence)

    def fail(self, job_id: int, error: Exception) -> None:
        if not isinstance(error, GrammarError):  # the client's fault, which the request's log line reports
            logger.error("A reply failed", exc_info=error)
        self.cancel(job_id)
        self._outputs.append(Output(job_id, error=JobError.of(error)))

    def step(self) -> list[Output]:
        self.submit()
        return self.collect()

    def submit(self) -> None:
        """Hand the runner as many steps as can be planned."""
        while len(self._in_flight) < self._runner.max_steps_in_flight and self._submit_step():
            pass

    def collect(self) -> list[Output]:
        """Wait for the oldest step in flight, if there is one."""
        if self._in_flight:
            self._collect_step()
        outputs, self._outputs = self._outputs, []
        return outputs

    def _submit_step(self) -> bool:
        started = time.perf_counter()
        if not (sequence_steps := self._plan()):
            return False
        batch, num_rows = Batch([], []), 0
        for sequence_step in sequence_steps:
            num_rows += sequence_step.add_to(batch, num_rows)
        self._in_flight.append(_StepInFlight(sequence_steps, num_rows, time.perf_counter() - started))
        try:
            self._runner.submit(batch)
        except Exception as error:
            self._recover(error)
            return False
        return True

    def _plan(self) -> list[SequenceStep]:
        num_sequences = min(len(self._sequences), self._max_running)
        can_overlap = self._runner.max_steps_in_flight > 1
        is_overlapping = can_overlap and self.overlap.is_wanted(num_sequences)
        sequence_steps: list[SequenceStep] = []
        max_num_seqs = num_sequences
        if self._in_flight:
            if not (is_overlapping and self.scheduler.can_plan_ahead()):
                return []
            picking = [each for each in self._in_flight[-1].sequence_steps if each.points and self._is_open(each)]
            sequence_steps = [each.chained() for each in picking if self._should_chain(each)]
            if not self.overlap.pays(num_sequences, len(picking) - len(sequence_steps)):
                return []
        elif is_overlapping:
            max_num_seqs = self.overlap.batch_size(num_sequences)
        planned = self.scheduler.schedule(max_num_seqs, len(sequence_steps))
        spare_tokens = self.settings.max_step_tokens - len(sequence_steps)
        spare_tokens -= sum(stop - sequence.num_computed for sequence, stop in planned)
        step_cost = self.cost.fixed_in_tokens / max(len(sequence_steps) + len(planned), 1)
        for index, (sequence, stop) in enumerate(planned):
            points: list[DraftPoint] = []
            drafted_ids: list[int] = []
            if stop == len(sequence.token_ids):
                fair_share = 2 * spare_tokens // (len(planned) - index + 1)
                points, drafted_ids = self._draft(sequence, fair_share, step_cost, is_overlapping)
                spare_tokens -= len(drafted_ids)
                self.counts.drafted_tokens += len(drafted_ids)
            sequence_steps.append(SequenceStep(sequence, stop, points, drafted_ids))
        return sequence_steps

    def _should_chain(self, sequence_step: SequenceStep) -> bool:
        sequence = sequence_step.sequence
        guesser = self._guessers.get(sequence.job_id)
        # Where the grammar forces tokens, most chained steps would be void.
        is_hard_to_guess = guesser.hit_rate < _MIN_HIT_RATE if guesser else sequence.matcher is None
        has_room = self.pool.capacity(sequence.table) > sequence_step.stop
        return is_hard_to_guess and has_room and sequence_step.can_be_chained

    def _draft(
        self, sequence: Sequence, max_tokens: int, step_cost: float, is_overlapping: bool
    ) -> tuple[list[DraftPoint], list[int]]:
        length = len(sequence.token_ids)
        # A wrong draft could not be taken out of a recurrent state again.
        if self.settings.uses_drafts and self._runner.max_states is None:
            if (guesser := self._guessers.get(sequence.job_id)) is None:
                guesser = self._guessers[sequence.job_id] = NgramGuesser(self._tables, sequence)
            max_tokens = min(max_tokens, MAX_DRAFT_TOKENS, self.pool.capacity(sequence.table) - length)
            if is_overlapping and guesser.hit_rate < _MIN_HIT_RATE:
                max_tokens = 0
            # A grammar that fails down a guessed path need not fail on the path that the model takes.
            with contextlib.suppress(GrammarError):
                return draft(sequence, guesser, max_tokens, step_cost)
        return [DraftPoint(length, sequence.matcher)], []

    def _collect_step(self) -> None:
        step, started = self._in_flight[0], time.perf_counter()
        while self._learners:
            self._learners.pop().learn()
        self._spent = None
        step.host_s += time.perf_counter() - started
        try:
            picks, device_s = self._runner.collect()
        except Exception as error:
            self._recover(error)
            return
        started = time.perf_counter()
        self._spent = self._in_flight.popleft(), picks
        for sequence_step in filter(self._is_open, step.sequence_steps):
            self._verify(sequence_step, picks)
        step.host_s += time.perf_counter() - started
        self.cost.record(step.num_rows, step.host_s + device_s)
        self.overlap.record(len(step.sequence_steps), step.host_s, device_s)
        self.counts.steps += 1
        self.counts.computed_tokens += step.num_rows

    def _verify(self, sequence_step: SequenceStep, picks: Picks) -> None:
        sequence = sequence_step.sequence
        if guesser := self._guessers.get(sequence.job_id):
            self._learners.append(guesser)
        try:
            output = sequence_step.verify(picks, guesser)
        except Exception as error:
            self.fail(sequence.job_id, error)
            return
        if sequence_step.points:
            self.counts.accepted_tokens += max(sequence.num_computed - sequence_step.stop, 0)
            self.pool.publish(sequence.table, sequence.token_ids, sequence.num_computed)
        if sequence.num_computed in self.scheduler.snapshot_positions(sequence):
            self.pool.take_snapshot(sequence.table)
        self._deliver(output)

    def _recover(self, error: Exception) -> None:
        """The steps in flight are lost. Their sequences are computed again one by one, to find the cause."""
        if isinstance(error, DeviceLostError):
            raise error
        self.pool.clear_cache()  # the prefix cache lists pages that those steps failed to fill
        lost = {each.sequence: None for step in self._in_flight for each in step.sequence_steps if self._is_open(each)}
        is_alone = len({each.sequence for step in self._in_flight for each in step.sequence_steps}) == 1
        self._in_flight.clear()
        if lost and is_alone:
            self.fail(next(iter(lost)).job_id, error)
        else:
            self.scheduler.isolate(list(lost))

    def _is_open(self, sequence_step: SequenceStep) -> bool:
        """False if its job has ended or was cancelled while the step was in flight."""
        return self._sequences.get(sequence_step.sequence.job_id) is sequence_step.sequence

    def _deliver(self, output: Output | None) -> None:
        if output is not None:
            self._outputs.append(output)
            self.counts.reply_tokens += len(output.token_ids)
            if output.finish_reason:
                self.cancel(output.job_id)
