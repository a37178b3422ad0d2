"""Follows one reply to one prompt, from the engine's outputs to its last event.

That may take several jobs: the reply stops for a probe where the mask overrules the model, goes back where a value is
respelled or fails its check, and has its reasoning closed where that outruns its budget.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from chat_templates.events import Conflict, Event, TurnEnd
from chat_templates.formats.bound import BoundFormat
from chat_templates.formats.markers import Thinking
from chat_templates.grammar.turn import TurnGrammar
from chat_templates.reply.check_error import CheckError, ConflictError
from chat_templates.reply.conflicts.given_texts import GivenTexts
from chat_templates.reply.conflicts.planner import ProbePlanner
from chat_templates.reply.conflicts.probe import Probe
from chat_templates.reply.conflicts.repair import Accepts, Repair
from chat_templates.reply.delivery import CheckValue, Delivery, SentPrefix
from chat_templates.reply.logprobs import TokenReporter
from chat_templates.reply.parser import TurnParser
from chat_templates.reply.reply_tokens import ReplyTokens
from chat_templates.reply.resampling import Resampler
from chat_templates.request import TurnRequest, thinking_budget
from decoding.job import FinishReason, Job, Output
from decoding.sampling import Sampling
from decoding.vocabulary import Vocabulary

# Past this, a repair only leads back to the same overrule.
_MAX_REPAIRS_AT_ONE_POSITION = 4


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


class Attempt:
    """The caller runs `job` and hands its outputs to `read`. Once `job` is None, it calls `resume`."""

    def __init__(
        self,
        setup: Setup,
        calls: BoundFormat,
        vocabulary: Vocabulary,
        reporter: TokenReporter,
        given: GivenTexts,
        check_value: CheckValue | None = None,
        prefix: SentPrefix | None = None,
    ) -> None:
        """A retry has the last two arguments, and begins with `resume`."""
        if setup.watches_conflicts or (setup.job.is_traced and setup.job.constraint is not None):
            setup = replace(setup, job=replace(setup.job, reports_overrules=True, frame_texts=calls.frame_texts))
        self._setup, self._vocabulary, self._reporter = setup, vocabulary, reporter
        request, grammar = setup.request, setup.grammar
        self._thinking_budget = thinking_budget(request)
        self._new_parser = partial(TurnParser, request, grammar, setup.thinking, calls, vocabulary)
        self.parser = self._new_parser()
        self._tokens = ReplyTokens(grammar, calls, vocabulary)
        self.delivery = Delivery(self._tokens, check_value, prefix)
        self._planner = ProbePlanner(request, grammar, calls, given) if setup.watches_conflicts else None
        self._resampler: Resampler | None = None
        self._probe: Probe | None = None
        self._num_repairs: Counter[int] = Counter()  # by position
        self._repair_end = 0  # the position after the last repair's tokens
        self._steering: tuple[int, int] | None = None  # if that repair is steered: the calls before it, and its length
        self._num_discarded = 0  # tokens of past probes, and those that repairs replaced
        self.num_cached_tokens = 0
        self.failure: CheckError | None = None
        self.job: Job | None = setup.job
        for token_id in prefix.token_ids if prefix else ():
            self._feed(token_id)
        self._num_prefix_tokens, self.delivery.num_fixed_bytes = len(self._tokens.ids), self.parser.num_fixed_bytes

    @property
    def num_tokens(self) -> int:
        """All that the model has generated."""
        num_probe_tokens = len(self._probe.token_ids) if self._probe else 0
        return len(self._tokens.ids) - self._num_prefix_tokens + self._num_discarded + num_probe_tokens

    def read(self, output: Output, events: list[Event]) -> None:
        """Adds the events up to the end of the output, of the reply or of the job. Raises ConflictError."""
        if self.job is self._setup.job:  # a later job would count the first one's tokens
            self.num_cached_tokens = output.num_cached_tokens
        if (probe := self._probe) is not None:
            self._extend(probe, output.token_ids)
            is_over = output.finish_reason is not None or probe.finish_reason is not None
            if is_over or (probe.is_verdict_due and isinstance(probe.verdict(), Repair)):
                self.job = None
            return
        try:
            self._read_reply(output, events)
        except CheckError as error:
            self.failure, self.job = error, None

    def resume(self) -> list[Event]:
        """Makes the next job, or returns the last events if no room is left. Raises ConflictError or CheckError."""
        if (failure := self.failure) is not None:
            self.failure = None
            if self._planner is None:
                return self._start(self._resample(failure))
            self._probe = self._planner.for_failed_check(self.parser, failure.violation, self._accepts())
        if (probe := self._probe) is None:
            return self._start(self._masked_job())
        if isinstance(verdict := probe.verdict(), Repair):
            return self._start(self._apply(probe, verdict))
        job = replace(self._setup.job, constraint=None, sampling=Sampling(temperature=0), min_tokens=0)
        job = replace(job, reply_ids=self._tokens.ids + probe.token_ids, is_traced=False, reports_overrules=False)
        return self._start(job, verdict)

    def _read_reply(self, output: Output, events: list[Event]) -> None:
        parser, budget = self.parser, self._thinking_budget
        for index, token_id in enumerate(output.token_ids):
            wanted_id = output.wanted_ids.get(index)
            if wanted_id is not None and not self._is_overrule(wanted_id, token_id):
                wanted_id = None
            if wanted_id is not None and self._begin_probe(wanted_id, token_id):
                return None
            if token_id in self._vocabulary.end_ids and not self._setup.job.ignore_end:
                return events.extend(self._end("stop", num_end_tokens=1))
            self.delivery.outbox.add_reports(len(self._tokens.ids) + 1, self._reporter.report(output, index, wanted_id))
            self._feed(token_id)
            events += self.delivery.release(parser)
            if parser.ending is not None:
                return events.extend(self._end(parser.ending))
            if budget is not None and parser.num_reasoning_tokens >= budget and parser.can_close_reasoning:
                return events.extend(self._close_reasoning())
        return events.extend(self._end(output.finish_reason) if output.finish_reason else ())

    def _start(self, job: Job, open_conflict: Conflict | None = None) -> list[Event]:
        """Discarded tokens count against the limit. If no room is left, `open_conflict` is listed as failed."""
        job = replace(job, max_tokens=job.max_tokens - self._num_discarded)
        if len(job.reply_ids) >= job.max_tokens:
            return self._end("length", open_conflict=open_conflict)
        self.job = job
        self._reporter.begin_job()
        return []

    def _masked_job(self) -> Job:
        return replace(self._setup.job, reply_ids=list(self._tokens.ids))

    def _is_overrule(self, wanted_id: int, picked_id: int) -> bool:
        """A jump-forward token is overruled even by an allowed one that is shorter: `-` may lead to `-1`, not `-a`."""
        position = len(self._tokens.ids)
        if position < self._repair_end or not (self._setup.job.is_traced or self.parser.open_text is not None):
            return False
        matcher = self._tokens.matcher_after(position)
        is_allowed = wanted_id in self._vocabulary.end_ids if matcher.is_finished else matcher.allows(wanted_id)
        return not is_allowed or len(self._text([wanted_id])) < len(self._text([picked_id]))

    def _begin_probe(self, wanted_id: int, picked_id: int) -> bool:
        if (planner := self._planner) is None:
            return False
        if self._steering is not None:
            num_calls, num_repair_bytes = self._steering
            if num_calls == self.parser.num_calls and planner.is_still_steered(self.parser, num_repair_bytes):
                return False
            self._steering = None
        probe = planner.for_overrule(self.parser, self._text([wanted_id]), self._text([picked_id]), self._accepts())
        if probe is None:
            return False
        self._extend(probe, [wanted_id])
        self._probe, probe.picked_id, self.job = probe, picked_id, None
        return True

    def _extend(self, probe: Probe, token_ids: list[int]) -> None:
        probe.extend(token_ids, self._text(token_ids), has_ended=not self._vocabulary.end_ids.isdisjoint(token_ids))

    def _text(self, token_ids: list[int]) -> bytes:
        return b"".join(self.parser.spelling(i) for i in token_ids if i not in self._vocabulary.end_ids)

    def _apply(self, probe: Probe, repair: Repair) -> Job:
        """Go back to where the repair first differs from the reply, and have the engine force the rest of it."""
        tokens, start, position = self._tokens, self._open_start(), len(self._tokens.ids)
        own_text, repair_text = probe.text.replace(b"\xff", b""), repair.text.replace(b"\xff", b"")
        self._num_repairs[position] += 1
        is_stuck = self._num_repairs[position] > _MAX_REPAIRS_AT_ONE_POSITION
        if is_stuck or not repair_text.startswith(tokens.text[start : self.delivery.num_fixed_bytes]):
            message, wanted = "it cannot be written in a valid way", own_text.decode(errors="replace")
            raise ConflictError(Conflict(self.parser.tool_name, "", "schema", message, wanted, "failed"), {})
        num_kept, forced_ids = tokens.retokenize(start, repair.text)
        if repair.is_whole:
            forced_ids.append(min(self._vocabulary.end_ids))
        elif probe.picked_id is not None:
            # The mask's own token keeps the usual tokenization, but it must not say more than the model did.
            picked_text = tokens.text[start:] + self._vocabulary.spell(probe.picked_id)
            if picked_text.startswith(repair_text) and (repair.is_steered or picked_text == repair_text):
                num_kept, forced_ids = position, [probe.picked_id]
        self._num_discarded += position - num_kept + len(probe.token_ids)
        self._probe = None
        if num_kept < position or probe.picked_id is None:  # a failed check leaves the parser spent
            self._go_back(num_kept)
        if repair.reviews:
            self.delivery.outbox.add_reports(num_kept, self._reporter.report_conflict(own_text))
        self.delivery.reviews += repair.reviews
        self._repair_end = num_kept + len(forced_ids)
        self._steering = (len(self.delivery.calls), len(repair.text)) if repair.is_steered else None
        return replace(self._masked_job(), forced_ids=forced_ids)

    def _resample(self, failure: CheckError) -> Job:
        """Under `force`: go back to before the offending value, and ban it."""
        job, tokens = self._setup.job, self._tokens
        self._resampler = self._resampler or Resampler(tokens.matcher_after(0), self._vocabulary)
        num_fixed = max(tokens.num_reaching(self.delivery.num_fixed_bytes), tokens.num_before(failure.value_start))
        resumed = self._resampler.go_back(tokens.ids, num_fixed, failure.span)
        if resumed is None:
            raise failure
        num_kept, bans = resumed
        self._go_back(num_kept)
        # With the same noise, the model would walk the same path right up to the ban.
        sampling = replace(job.sampling, seed=job.sampling.seed + (self._resampler.num_failures << 48))
        return replace(self._masked_job(), bans=bans, sampling=sampling)

    def _go_back(self, num_kept: int) -> None:
        self._tokens.truncate(num_kept)
        self.delivery.outbox.go_back(num_kept)
        self.parser = self._new_parser()
        for token_id in self._tokens.ids:
            self.delivery.outbox.add(self.parser.feed(token_id))

    def _open_start(self) -> int:
        """Where the open call or answer begins in the reply."""
        return len(self._tokens.text) - len((self.parser.open_text or b"").replace(b"\xff", b""))

    def _accepts(self) -> Accepts:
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
        return self.delivery.release(self.parser)

    def _feed(self, token_id: int) -> None:
        self._tokens.append(token_id)
        self.delivery.outbox.add(self.parser.feed(token_id))

    def _end(self, reason: FinishReason, num_end_tokens: int = 0, open_conflict: Conflict | None = None) -> list[Event]:
        parser = self.parser
        events = self.delivery.finish(parser, reason)
        end = TurnEnd(
            "calls" if reason == "stop" and parser.num_calls else reason,
            self.num_tokens + num_end_tokens,
            parser.num_reasoning_tokens,
            self.num_cached_tokens,
            parser.is_in_call and reason == "length",
            parser.stop_string,
            (*self.delivery.conflicts, *filter(None, [open_conflict])),
        )
        return [*events, end]
