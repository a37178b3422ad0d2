"""Follows one reply from the engine's outputs to its last event.

A turn may take several jobs: it goes back where a check fails, and steps in where reasoning outruns its budget.
"""

from dataclasses import replace
from functools import partial

from chat_templates.events import Event, TurnEnd
from chat_templates.formats.bound import BoundFormat
from chat_templates.formats.markers import Thinking
from chat_templates.grammar.turn import TurnGrammar
from chat_templates.reply.check_error import CheckError
from chat_templates.reply.logprobs import TokenReporter
from chat_templates.reply.parser import TurnParser
from chat_templates.reply.resampling import Resampler
from chat_templates.request import TurnRequest, thinking_budget
from decoding.job import FinishReason, Job, Output
from decoding.vocabulary import Vocabulary


class Turn:
    def __init__(
        self,
        job: Job,
        request: TurnRequest,
        grammar: TurnGrammar,
        thinking: Thinking | None,
        calls: BoundFormat,
        vocabulary: Vocabulary,
    ) -> None:
        self._num_top_logprobs = job.sampling.num_top_logprobs
        if job.is_traced:
            job = replace(job, sampling=replace(job.sampling, num_top_logprobs=self._num_top_logprobs or 1))
        self._first_job = job
        self._thinking = thinking
        self._budget = thinking_budget(request)
        self._vocabulary = vocabulary
        self._new_parser = partial(TurnParser, request, grammar, thinking, calls, vocabulary)
        self._parser = self._new_parser()
        self._reporter = TokenReporter(job, vocabulary, self._num_top_logprobs, first_step=0)
        self._resampler = None if job.matcher is None else Resampler(job.matcher, vocabulary)
        self._token_ids: list[int] = []
        self._num_fixed = 0  # tokens that have been sent, and can no longer be taken back
        self._held_reports: list[list[Event]] = []  # of each token after those
        self._num_cached_tokens = 0
        self.failure: CheckError | None = None
        self.job: Job | None = job  # None once it must be dropped and the turn resumed

    def read(self, output: Output) -> list[Event]:
        """Events up to the end of the output, of the turn or of the job."""
        events: list[Event] = []
        if self.job is self._first_job:  # a resumed job reads its own first try
            self._num_cached_tokens = output.num_cached_tokens
        try:
            for index, token_id in enumerate(output.token_ids):
                if token_id in self._vocabulary.end_ids and not self._first_job.ignore_end:
                    return events + self._end("stop", num_end_tokens=1)
                events += self._feed(token_id, self._reporter.report(output, index))
                if self._parser.ending is not None:
                    return events + self._end(self._parser.ending)
                is_over_budget = self._budget is not None and self._parser.num_reasoning_tokens >= self._budget
                if is_over_budget and self._parser.can_close_reasoning:
                    return events + self._close_reasoning()
            if output.finish_reason is not None:
                events += self._end(output.finish_reason)
        except CheckError as error:
            self.failure, self.job = error, None
        return events

    def resume(self) -> None:
        """Make the next job. After a failed check, raises that failure if there is nothing more to try."""
        job = self._first_job
        if self.failure is not None:
            job = self._go_back(self.failure)
        elif job.matcher is not None:
            job = replace(job, matcher=(matcher := job.matcher.copy()))
            matcher.consume(self._token_ids)
        self.job, self.failure = replace(job, reply_ids=list(self._token_ids)), None
        self._reporter = TokenReporter(self.job, self._vocabulary, self._num_top_logprobs, self._reporter.last_step)

    def _go_back(self, failure: CheckError) -> Job:
        """To before the offending value."""
        assert self._resampler is not None
        resumed = self._resampler.go_back(self._token_ids, self._num_fixed, failure.span)
        if resumed is None:
            raise failure
        num_kept, constraint = resumed
        del self._token_ids[num_kept:], self._held_reports[num_kept - self._num_fixed :]
        self._parser = self._new_parser()
        for token_id in self._token_ids:
            self._parser.feed(token_id)  # these events have been sent
        # With the same noise, the model would walk the same path right up to the ban.
        sampling = self._first_job.sampling
        sampling = replace(sampling, seed=sampling.seed + (self._resampler.num_failures << 48))
        return replace(self._first_job, matcher=constraint, sampling=sampling)

    def _close_reasoning(self) -> list[Event]:
        assert self._thinking is not None
        closer, encode = self._thinking.closer, self._vocabulary.encode
        token_ids = encode(f"\n{closer.text}") if closer.token_id is None else [*encode("\n"), closer.token_id]
        if len(self._token_ids) + len(token_ids) >= self._first_job.max_tokens:
            return self._end("length")
        self.job = None
        return [event for token_id in token_ids for event in self._feed(token_id, [])]

    def _feed(self, token_id: int, reports: list[Event]) -> list[Event]:
        self._token_ids.append(token_id)
        self._held_reports.append(reports)
        events = self._parser.feed(token_id)
        return events if self._parser.is_holding else self._fix_tokens() + events

    def _end(self, reason: FinishReason, num_end_tokens: int = 0) -> list[Event]:
        parser = self._parser
        events = parser.finish(reason)
        ending = TurnEnd(
            "calls" if reason == "stop" and parser.num_calls else reason,
            len(self._token_ids) + num_end_tokens,
            parser.num_reasoning_tokens,
            self._num_cached_tokens,
            parser.is_in_call and reason == "length",
            parser.stop_string,
        )
        return [*self._fix_tokens(), *events, ending]

    def _fix_tokens(self) -> list[Event]:
        reports = [event for events in self._held_reports for event in events]
        self._num_fixed, self._held_reports = len(self._token_ids), []
        return reports
