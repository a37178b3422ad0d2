"""Follows one reply to one prompt, from the engine's outputs to its last event.

That may take several jobs: the reply stops for a probe where the mask overrules the model, goes back where a value is
respelled or fails its check, and has its reasoning closed where that outruns its budget.
"""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from chat_templates.events import Conflict, Event, TurnEnd
from chat_templates.formats.bound import BoundFormat
from chat_templates.formats.markers import Thinking
from chat_templates.grammar.turn import TurnGrammar
from chat_templates.reply.check_error import CheckError, ConflictError
from chat_templates.reply.conflicts.judge import Repair
from chat_templates.reply.conflicts.probe import MAX_PROBE_TOKENS, Accepts, Probe, ProbePlanner
from chat_templates.reply.conflicts.steering import Review
from chat_templates.reply.logprobs import TokenReporter
from chat_templates.reply.outbox import Outbox
from chat_templates.reply.parser import StreamedValue, TurnParser
from chat_templates.reply.reply_tokens import ReplyTokens
from chat_templates.reply.resampling import Resampler
from chat_templates.request import TurnRequest, thinking_budget
from decoding.job import FinishReason, Job, Output
from decoding.sampling import Sampling
from decoding.vocabulary import Vocabulary

# A repair that keeps leading to the same conflict is none.
_MAX_PROBES_AT_ONE_PLACE = 4


@dataclass(frozen=True)
class Setup:
    """A rendered and compiled request, and its first job."""

    request: TurnRequest
    grammar: TurnGrammar
    thinking: Thinking | None
    job: Job

    @property
    def watches_conflicts(self) -> bool:
        """A regex, a choice or a grammar is there to force the model."""
        return self.request.on_conflict != "force" and bool(self.grammar.tool_schemas or self.grammar.answer_schema)


class Opening(NamedTuple):
    """The part of a call or an answer that has been sent unfinished."""

    marked: bytes  # as the parser sees it
    num_sent: int  # as `Outbox` counts


class Attempt:
    def __init__(
        self,
        setup: Setup,
        calls: BoundFormat,
        vocabulary: Vocabulary,
        reporter: TokenReporter,
        check_value: Callable[[str | None, Any], None] | None = None,
    ) -> None:
        """`check_value` sees each finished call or answer before it goes out."""
        if setup.watches_conflicts or (setup.job.is_traced and setup.job.constraint is not None):
            setup = replace(setup, job=replace(setup.job, reports_overrules=True, frame_texts=calls.frame_texts))
        self._setup, self._calls, self._vocabulary = setup, calls, vocabulary
        self._reporter, self._check_value = reporter, check_value
        request, grammar = setup.request, setup.grammar
        self._thinking_budget = thinking_budget(request)
        self._new_parser = partial(TurnParser, request, grammar, setup.thinking, calls, vocabulary)
        self.parser = self._new_parser()
        self._tokens = ReplyTokens(grammar, calls, vocabulary)
        self._outbox = Outbox()
        self._planner = ProbePlanner(request, grammar, calls) if setup.watches_conflicts else None
        self._resampler: Resampler | None = None
        self._num_fixed_bytes = 0  # that have been sent, and can no longer be taken back
        self._num_given = 0  # tokens up to the end of the last repair
        self._steered_from: int | None = None  # the length of that repair, if it left the rest to the mask
        self._probe: Probe | None = None
        self._probe_ids: list[int] = []
        self._picked_id: int | None = None  # what the mask chose in place of the probe's first token
        self._num_probes: Counter[int] = Counter()  # by position
        self._reviews: list[Review] = []  # for the open call or answer
        self._num_reviewed_calls = 0
        self.num_cached_tokens = 0
        self._num_discarded = 0  # tokens of probes, and those that repairs replaced
        self.conflicts: list[Conflict] = []
        self.failure: CheckError | None = None
        self._sent_value: StreamedValue | None = None
        self._opening: Opening | None = None
        self._num_opening_tokens = 0
        self.job: Job | None = setup.job  # None once it must be dropped and the attempt resumed

    @property
    def num_tokens(self) -> int:
        """All that the model has generated."""
        return len(self._tokens.ids) - self._num_opening_tokens + self._num_discarded + len(self._probe_ids)

    def begin(self, opening: Opening | None) -> list[Event]:
        """For a retry, which must go on from what an earlier attempt has sent."""
        if opening is not None:
            self._opening, self._outbox = opening, Outbox(opening.num_sent)
            for token_id in self._calls.encode(opening.marked):
                self._feed(token_id)
            self._num_opening_tokens, self._num_fixed_bytes = len(self._tokens.ids), self.parser.num_fixed_bytes
        return self._start(self._after_tokens(self._setup.job))

    def sent_opening(self) -> Opening | None:
        if (value := self._sent_value) is None:
            return self._opening
        text = bytes(self._tokens.text[value.start :])
        sent = text[: self._num_fixed_bytes - value.start]
        num_sent = len(sent.decode(errors="ignore")) + bool(value.head)
        is_in_number = sent[-1:].isdigit() and text[len(sent) : len(sent) + 1] in (b",", b"}", b"]")
        return Opening(value.head + text[: len(sent) + is_in_number], num_sent)

    def read(self, output: Output, events: list[Event]) -> None:
        """Adds the events up to the end of the output, of the reply or of the job. Raises ConflictError."""
        if self.job is self._setup.job:  # a later job would count the first one's tokens
            self.num_cached_tokens = output.num_cached_tokens
        if self._probe is not None:
            self._follow_probe(output.token_ids, output.finish_reason is not None)
            if self._probe.verdict() is not None or self._probe.is_final:
                self.job = None
            return None
        try:
            for index, token_id in enumerate(output.token_ids):
                wanted_id = self._overruled(output.wanted_ids.get(index))
                if wanted_id is not None and self._begin_probe(wanted_id, token_id):
                    return None
                if token_id in self._vocabulary.end_ids and not self._setup.job.ignore_end:
                    return events.extend(self._end("stop", num_end_tokens=1))
                self._outbox.add_reports(len(self._tokens.ids) + 1, self._reporter.report(output, index, wanted_id))
                self._feed(token_id)
                events += self._release()
                if self.parser.ending is not None:
                    return events.extend(self._end(self.parser.ending))
                budget = self._thinking_budget
                if (
                    budget is not None
                    and self.parser.num_reasoning_tokens >= budget
                    and self.parser.can_close_reasoning
                ):
                    return events.extend(self._close_reasoning())
            if output.finish_reason is not None:
                events += self._end(output.finish_reason)
        except CheckError as error:
            self.failure, self.job = error, None

    def resume(self) -> list[Event]:
        """Makes the next job, or returns the last events if no room is left. Raises ConflictError or CheckError."""
        job, (failure, self.failure) = self._setup.job, (self.failure, None)
        if failure is not None and self._planner is None:
            return self._start(self._resample(failure))
        if failure is not None and self._planner is not None:
            self._probe = self._planner.for_failed_check(self.parser, failure.violation, self._acceptor())
            self._probe.is_final, self._picked_id = self.parser.is_finished, None
        if self._probe is None:
            return self._start(self._after_tokens(job))
        is_out_of_room = len(self._tokens.ids) + self._num_discarded + len(self._probe_ids) >= job.max_tokens
        if (repair := self._probe.verdict()) is not None:
            return self._start(self._apply(self._probe, repair))
        if is_out_of_room:
            return self._end("length")
        reply_ids = self._tokens.ids + self._probe_ids
        job = replace(job, constraint=None, sampling=Sampling(temperature=0), is_traced=False, reports_overrules=False)
        max_tokens = min(job.max_tokens, self._num_discarded + len(reply_ids) + MAX_PROBE_TOKENS)
        return self._start(replace(job, reply_ids=reply_ids, min_tokens=0, max_tokens=max_tokens))

    def _start(self, job: Job) -> list[Event]:
        """Discarded tokens count against the limit."""
        job = replace(job, max_tokens=job.max_tokens - self._num_discarded)
        if len(job.reply_ids) >= job.max_tokens:
            return self._end("length")
        self.job = job
        self._reporter.begin_job()
        return []

    def _after_tokens(self, job: Job) -> Job:
        return replace(job, reply_ids=list(self._tokens.ids))

    def _overruled(self, wanted_id: int | None) -> int | None:
        """A token that only splits allowed text differently is no overrule, and neither is one within a repair."""
        position = len(self._tokens.ids)
        if wanted_id is None or position < self._num_given:
            return None
        if not self._setup.job.is_traced and self.parser.open_text is None:
            return None
        matcher = self._tokens.matcher_after(position)
        is_allowed = wanted_id in self._vocabulary.end_ids if matcher.is_finished else matcher.allows(wanted_id)
        return None if is_allowed else wanted_id

    def _begin_probe(self, wanted_id: int, picked_id: int) -> bool:
        planner, parser = self._planner, self.parser
        if planner is None or (self._steered_from is not None and planner.is_still_steered(parser, self._steered_from)):
            return False
        self._steered_from = None
        wanted, picked = (b"" if i in self._vocabulary.end_ids else parser.spelling(i) for i in (wanted_id, picked_id))
        self._probe = planner.for_overrule(parser, wanted, picked, self._acceptor())
        if self._probe is None:
            return False
        self._probe_ids, self._picked_id, self.job = [wanted_id], picked_id, None
        self._probe.is_final = wanted_id in self._vocabulary.end_ids
        return True

    def _follow_probe(self, token_ids: list[int], is_last: bool) -> None:
        assert self._probe is not None
        self._probe_ids += token_ids
        self._probe.text += b"".join(self.parser.spelling(i) for i in token_ids if i not in self._vocabulary.end_ids)
        has_ended = not self._vocabulary.end_ids.isdisjoint(token_ids)
        self._probe.is_final = has_ended or len(self._probe_ids) >= MAX_PROBE_TOKENS
        if is_last:
            self.job = None

    def _apply(self, probe: Probe, repair: Repair) -> Job:
        """Go back to where the repair parts from the reply, and have the engine write the rest of it."""
        tokens, start, picked_id = self._tokens, self._open_start(), self._picked_id
        position, plain = len(tokens.ids), repair.text.replace(b"\xff", b"")
        self._num_probes[position] += 1
        is_stuck = self._num_probes[position] > _MAX_PROBES_AT_ONE_PLACE
        if is_stuck or not plain.startswith(tokens.text[start : self._num_fixed_bytes]):
            raise self._unrepairable(probe)
        num_kept, forced_ids = tokens.retokenize(start, repair.text)
        if repair.is_whole:
            forced_ids.append(min(self._vocabulary.end_ids))
        elif picked_id is not None and (tokens.text[start:] + self._vocabulary.spell(picked_id)).startswith(plain):
            num_kept, forced_ids = position, [picked_id]  # the mask's own choice says the same
        self._num_discarded += position - num_kept + len(self._probe_ids)
        self._probe, self._probe_ids = None, []
        self._go_back(num_kept)
        if repair.reviews:
            self._outbox.add_reports(num_kept, self._reporter.report_conflict(probe.text.replace(b"\xff", b"")))
        self._reviews += repair.reviews
        self._num_given = num_kept + len(forced_ids)
        self._steered_from = len(repair.text) if repair.is_steered else None
        return replace(self._after_tokens(self._setup.job), forced_ids=forced_ids)

    def _unrepairable(self, probe: Probe) -> ConflictError:
        text = probe.text.replace(b"\xff", b"").decode(errors="replace")
        message = "it cannot be written in a valid way"
        return ConflictError(Conflict(self.parser.tool_name, "", "schema", message, text, "failed"), {})

    def _resample(self, failure: CheckError) -> Job:
        """Go back to before the offending value, and ban it."""
        job, tokens = self._setup.job, self._tokens
        self._resampler = self._resampler or Resampler(tokens.matcher_after(0), self._vocabulary)
        num_fixed = max(tokens.num_reaching(self._num_fixed_bytes), tokens.num_before(failure.value_start))
        resumed = self._resampler.go_back(tokens.ids, num_fixed, failure.span)
        if resumed is None:
            raise failure
        num_kept, bans = resumed
        self._go_back(num_kept)
        # With the same noise, the model would walk the same path right up to the ban.
        sampling = replace(job.sampling, seed=job.sampling.seed + (self._resampler.num_failures << 48))
        return replace(job, bans=bans, sampling=sampling, reply_ids=list(tokens.ids))

    def _go_back(self, num_kept: int) -> None:
        self._tokens.truncate(num_kept)
        self._outbox.go_back(num_kept)
        self.parser = self._new_parser()
        for token_id in self._tokens.ids:
            self._outbox.add(self.parser.feed(token_id))

    def _open_start(self) -> int:
        return len(self._tokens.text) - len((self.parser.open_text or b"").replace(b"\xff", b""))

    def _acceptor(self) -> Accepts:
        return partial(self._tokens.accepts, self._open_start())

    def _close_reasoning(self) -> list[Event]:
        assert self._setup.thinking is not None
        closer, encode = self._setup.thinking.closer, self._vocabulary.encode
        token_ids = encode(f"\n{closer.text}") if closer.token_id is None else [*encode("\n"), closer.token_id]
        if len(self._tokens.ids) + len(token_ids) >= self._setup.job.max_tokens:
            return self._end("length")
        self.job = None
        for token_id in token_ids:
            self._feed(token_id)
        return self._release()

    def _feed(self, token_id: int) -> None:
        self._tokens.append(token_id)
        self._outbox.add(self.parser.feed(token_id))

    @property
    def _is_holding(self) -> bool:
        """What a review may yet refuse is not streamed."""
        if self.parser.is_in_call:
            return bool(self._reviews or self._check_value)
        return self.parser.is_in_answer and self._check_value is not None

    def _release(self) -> list[Event]:
        parser = self.parser
        if parser.num_calls > self._num_reviewed_calls:
            self._num_reviewed_calls = parser.num_calls
            self._review()
            self._opening = None
        elif self._is_holding:
            return []
        self._num_fixed_bytes = max(self._num_fixed_bytes, parser.num_fixed_bytes)
        self._sent_value = parser.streamed_value
        return self._outbox.take(self._tokens.num_before(self._num_fixed_bytes))

    def _review(self) -> None:
        self._steered_from = None
        if self._reviews or self._check_value:
            tool_name, text = self.parser.last_value
            value, (reviews, self._reviews) = json.loads(text), (self._reviews, [])
            conflicts = [conflict for review in reviews if (conflict := review(value))]
            if self._check_value is not None:
                self._check_value(tool_name, value)
            self.conflicts += conflicts

    def _end(self, reason: FinishReason, num_end_tokens: int = 0) -> list[Event]:
        parser = self.parser
        self._outbox.add(parser.finish(reason))
        if reason == "stop" and parser.is_in_answer:
            self._review()
        elif self._is_holding:
            self._outbox.go_back(0)
        ending = TurnEnd(
            "calls" if reason == "stop" and parser.num_calls else reason,
            self.num_tokens + num_end_tokens,
            parser.num_reasoning_tokens,
            self.num_cached_tokens,
            parser.is_in_call and reason == "length",
            parser.stop_string,
            tuple(self.conflicts),
        )
        return [*self._outbox.take(len(self._tokens.ids)), ending]
