"""The engine's step: schedule, draft, run the model, and verify the drafts."""

import contextlib
import logging
import time
from dataclasses import dataclass, replace

from decoding.batch import Batch, DeviceLostError, Runner
from decoding.constraints.constraint import GrammarError
from decoding.engine.drafts.drafter import MAX_DRAFT_TOKENS, DraftPoint, draft
from decoding.engine.drafts.ngram_guesser import NgramGuesser
from decoding.engine.drafts.ngram_tables import NgramTables
from decoding.engine.drafts.step_cost import StepCost
from decoding.engine.pages import PagePool
from decoding.engine.scheduler import Scheduler
from decoding.engine.sequence import Sequence
from decoding.engine.sequence_step import SequenceStep
from decoding.engine.stats import EngineCounts, EngineStats
from decoding.job import Job, Output
from decoding.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineSettings:
    max_num_seqs: int = 64
    max_step_tokens: int = 256
    uses_drafts: bool = True
    caches_prefixes: bool = True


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
        self.max_length = runner.num_pages * runner.page_size
        self._tables = NgramTables(vocabulary)
        self.cost = StepCost()
        self._sequences: dict[int, Sequence] = {}
        self._guessers: dict[int, NgramGuesser] = {}
        self._outputs: list[Output] = []

    @property
    def has_work(self) -> bool:
        return bool(self._sequences or self._outputs)

    def stats(self) -> EngineStats:
        """May be called from any thread. It takes no lock, so the figures can be a step apart."""
        scheduler, usage = self.scheduler, 1 - self.pool.num_available / self.pool.num_pages
        num_running, num_waiting = len(scheduler.running), len(scheduler.waiting)
        return EngineStats(num_running, num_waiting, usage, scheduler.num_preemptions, replace(self.counts))

    def add(self, job_id: int, job: Job) -> None:
        try:
            if not job.prompt_ids or not 0 < job.max_tokens <= self.max_length - len(job.prompt_ids):
                raise ValueError(f"a job needs a prompt and a reply that fit in {self.max_length} tokens")
            sequence = self._sequences[job_id] = Sequence(job_id, job, self._vocabulary)
        except Exception as error:
            self._fail(job_id, error)
            return
        self.scheduler.add(sequence)
        self._deliver(sequence.report())

    def cancel(self, job_id: int) -> None:
        """Does nothing if the job has already ended."""
        self._guessers.pop(job_id, None)
        if sequence := self._sequences.pop(job_id, None):
            self.scheduler.remove(sequence)

    def step(self) -> list[Output]:
        started = time.perf_counter()
        if sequence_steps := self._plan():
            self._run(sequence_steps, started)
        outputs, self._outputs = self._outputs, []
        return outputs

    def _plan(self) -> list[SequenceStep]:
        planned = self.scheduler.schedule()
        spare_tokens = self.settings.max_step_tokens - sum(stop - s.num_computed for s, stop in planned)
        sequence_steps = []
        for index, (sequence, stop) in enumerate(planned):
            points: list[DraftPoint] = []
            drafted_ids: list[int] = []
            if stop == len(sequence.token_ids):
                fair_share = 2 * spare_tokens // (len(planned) - index + 1)
                points, drafted_ids = self._draft(sequence, fair_share, self.cost.fixed_in_tokens / len(planned))
                spare_tokens -= len(drafted_ids)
                self.counts.drafted_tokens += len(drafted_ids)
            sequence_steps.append(SequenceStep(sequence, stop, points, drafted_ids))
        return sequence_steps

    def _draft(self, sequence: Sequence, max_tokens: int, step_cost: float) -> tuple[list[DraftPoint], list[int]]:
        length = len(sequence.token_ids)
        # A wrong draft could not be taken out of a recurrent state again.
        if self.settings.uses_drafts and self._runner.max_states is None:
            if sequence.job_id not in self._guessers:
                self._guessers[sequence.job_id] = NgramGuesser(self._tables, sequence)
            max_tokens = min(max_tokens, MAX_DRAFT_TOKENS, self.pool.capacity(sequence.table) - length)
            # A grammar that fails down a guessed path need not fail on the path that the model takes.
            with contextlib.suppress(GrammarError):
                return draft(sequence, self._guessers[sequence.job_id], max_tokens, step_cost)
        return [DraftPoint(length, sequence.matcher)], []

    def _run(self, sequence_steps: list[SequenceStep], started: float) -> None:
        batch, num_rows = Batch([], []), 0
        for sequence_step in sequence_steps:
            num_rows += sequence_step.add_to(batch, num_rows)
        try:
            picks = self._runner.run(batch)
        except DeviceLostError:
            raise
        except Exception as error:
            self.pool.clear_cache()  # the prefix cache lists pages that this step failed to fill
            if len(sequence_steps) == 1:
                self._fail(sequence_steps[0].sequence.job_id, error)
            else:
                self.scheduler.isolate([sequence_step.sequence for sequence_step in sequence_steps])
            return
        for sequence_step in sequence_steps:
            sequence = sequence_step.sequence
            try:
                output = sequence_step.verify(picks, self._guessers.get(sequence.job_id))
            except Exception as error:
                self._fail(sequence.job_id, error)
            else:
                self.counts.accepted_tokens += sequence.num_computed - sequence_step.stop
                self.pool.publish(sequence.table, sequence.token_ids, sequence.num_computed)
                if sequence.num_computed in self.scheduler.snapshot_positions(sequence):
                    self.pool.take_snapshot(sequence.table)
                self._deliver(output)
        self.cost.record(num_rows, time.perf_counter() - started)
        self.counts.steps += 1
        self.counts.computed_tokens += num_rows

    def _deliver(self, output: Output | None) -> None:
        if output is not None:
            self._outputs.append(output)
            self.counts.reply_tokens += len(output.token_ids)
            if output.finish_reason:
                self.cancel(output.job_id)

    def _fail(self, job_id: int, error: Exception) -> None:
        if not isinstance(error, GrammarError):  # the client's fault, which the request's log line reports
            logger.error("A reply failed", exc_info=error)
        self.cancel(job_id)
        self._outputs.append(Output(job_id, error=error))
