"""One choice of a request, from the engine's outputs to its last event. After a conflict, it takes another attempt."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from chat_templates.events import Conflict, Event, Outcome, TurnEnd
from chat_templates.formats.arguments.outline import MISSING
from chat_templates.formats.bound import BoundFormat
from chat_templates.reply.attempt import Attempt, Setup
from chat_templates.reply.check_error import ConflictError
from chat_templates.reply.conflicts import retry
from chat_templates.reply.conflicts.given_texts import GivenTexts
from chat_templates.reply.logprobs import TokenReporter
from chat_templates.reply.transcript import Transcript
from chat_templates.request import RequestError, TurnRequest
from decoding.job import FinishReason, Job, Output
from decoding.vocabulary import Vocabulary

MAX_RETRIES = 2

# Renders and compiles a request for a retry. The job is that of the attempt before, with its token limit lowered.
Prepare = Callable[[TurnRequest, Job], Setup]


class Turn:
    def __init__(self, setup: Setup, calls: BoundFormat, vocabulary: Vocabulary, prepare: Prepare | None) -> None:
        """Without `prepare`, as for a raw prompt, there is no way to tell the model of a conflict."""
        self._first_setup = self._setup = setup
        self._calls, self._vocabulary, self._prepare = calls, vocabulary, prepare
        self._reporter = TokenReporter(vocabulary, setup.job.is_traced)
        self._given = GivenTexts(setup.request)  # without the notes of retries, which quote the model
        self._attempt = self._first_attempt = Attempt(setup, calls, vocabulary, self._reporter, self._given)
        self._transcript = Transcript()
        self._error: ConflictError | None = None  # of the attempt, until the turn is resumed
        self._unresolved: list[ConflictError] = []  # of earlier attempts
        self._conflicts: list[Conflict] = []
        self._num_retries = 0
        # Whether free text can take a call's place. It cannot once a part of that call has been streamed.
        self._may_decline = setup.request.tool_choice.mode == "auto" and setup.request.answer is None
        self._num_tokens = self._num_reasoning_tokens = 0  # of earlier attempts
        self.has_ended = False

    @property
    def job(self) -> Job | None:
        """None once it must be dropped and the turn resumed."""
        return None if self._error else self._attempt.job

    @property
    def is_resampling(self) -> bool:
        return self._attempt.failure is not None

    def read(self, output: Output) -> list[Event]:
        """Events up to the end of the output, of the turn or of the job."""
        events: list[Event] = []
        try:
            self._attempt.read(output, events)
        except ConflictError as error:
            self._error = error
        return self._set_has_ended(self._record(events))

    def resume(self) -> list[Event]:
        """Makes the next job, or returns the turn's last events. Raises a RequestError if the turn has failed."""
        error, self._error = self._error, None
        if error is None:
            try:
                events = self._attempt.resume()
            except ConflictError as raised:
                error = raised
        return self._set_has_ended(self._record(events) if error is None else self._retry(error))

    def _set_has_ended(self, events: list[Event]) -> list[Event]:
        self.has_ended = bool(events) and isinstance(events[-1], TurnEnd)
        return events

    def _retry(self, error: ConflictError) -> list[Event]:
        attempt, request = self._attempt, self._setup.request
        events = self._reporter.report_conflict(error.own_text.encode())
        is_repeat = any(earlier.conflict == error.conflict for earlier in self._unresolved)
        self._unresolved += [] if is_repeat else [error]
        self._conflicts += attempt.delivery.conflicts
        self._num_tokens += attempt.num_tokens
        self._num_reasoning_tokens += attempt.parser.num_reasoning_tokens
        prefix = attempt.delivery.sent_prefix()
        self._may_decline &= prefix is None
        if request.on_conflict == "error" or self._prepare is None:
            raise self._failure()
        room = self._first_setup.job.max_tokens - self._num_tokens
        if is_repeat or self._num_retries == MAX_RETRIES or room <= 0:
            return events + self._give_up("stop" if room > 0 else "length")
        self._num_retries += 1
        sent = self._transcript.end_attempt(attempt.delivery.calls, is_answer=error.conflict.tool is None)
        request = retry.next_request(request, sent, error, self._may_decline)
        if prefix is not None:  # its tokens have been counted, and no reasoning can come before them
            request, room = replace(request, thinking_budget=0), room + len(prefix.token_ids)
        elif request.thinking_budget:  # not down to 0, which would turn reasoning off and change the whole prompt
            budget = max(request.thinking_budget - attempt.parser.num_reasoning_tokens, 1)
            request = replace(request, thinking_budget=budget)
        try:
            self._setup = self._prepare(request, replace(self._setup.job, max_tokens=room, min_tokens=0))
        except RequestError:  # the context is full, or the template refuses the added messages
            return events + self._give_up("stop")
        self._attempt = Attempt(
            self._setup, self._calls, self._vocabulary, self._reporter, self._given, self._check_correction, prefix
        )
        return events + self._record(self._attempt.resume())

    def _check_correction(self, tool_name: str | None, value: Any) -> None:
        """Each call or answer of a retry, before it goes out."""
        if self._transcript.has_sent(tool_name, value):
            return
        answered = [e for e in self._unresolved if e.conflict.tool == tool_name or e.conflict.keyword == "name"]
        for error in answered:
            if error.conflict.keyword != "name" and retry.is_bent(error, value, self._may_decline, self._given):
                raise error
        for error in answered:
            delivered = tool_name if error.conflict.keyword == "name" else retry.delivered_value(error.conflict, value)
            self._conflicts.append(
                replace(error.conflict, outcome="corrected", delivered=None if delivered is MISSING else delivered)
            )
            self._unresolved.remove(error)

    def _record(self, events: list[Event]) -> list[Event]:
        """Without repeats. The end of a retry becomes that of the whole turn."""
        if self._attempt is self._first_attempt or not events or not isinstance(end := events[-1], TurnEnd):
            return self._transcript.record(events)
        events = self._transcript.record(events[:-1])
        self._conflicts += end.conflicts
        self._num_tokens += end.num_tokens
        self._num_reasoning_tokens += end.num_reasoning_tokens
        if end.reason == "length":
            return [*events, replace(self._end("length", "failed"), has_dropped_call=end.has_dropped_call)]
        has_declined = self._transcript.has_new_text and self._setup.request.tool_choice.mode == "auto"
        if not self._unresolved or has_declined:
            return [*events, replace(self._end("stop", "withdrawn"), stop_string=end.stop_string)]
        # The model has left the call out without a word, or has written something else in its place.
        return events + self._give_up("stop")

    def _give_up(self, reason: FinishReason) -> list[Event]:
        """The server tells the user, as the model has not. Where text cannot stand for the call, the turn fails."""
        if not self._may_decline:
            raise self._failure()
        conflict = self._unresolved[-1].conflict
        text = f"The call to {conflict.tool} was not made. {retry.describe(conflict)}."
        return [self._transcript.new_paragraph(text), self._end(reason, "withdrawn")]

    def _failure(self) -> ConflictError:
        error = self._unresolved[-1]
        error.conflicts = (*self._conflicts, *(earlier.conflict for earlier in self._unresolved))
        return error

    def _end(self, reason: FinishReason, outcome: Outcome) -> TurnEnd:
        return TurnEnd(
            "calls" if reason == "stop" and self._transcript.num_calls else reason,
            self._num_tokens,
            self._num_reasoning_tokens,
            self._first_attempt.num_cached_tokens,
            conflicts=(*self._conflicts, *(replace(error.conflict, outcome=outcome) for error in self._unresolved)),
            num_added_prompt_tokens=max(len(self._setup.job.prompt_ids) - len(self._first_setup.job.prompt_ids), 0),
        )
