"""Follows one reply from the engine's outputs to its last event, going back where a check fails."""

from collections.abc import Callable
from dataclasses import replace

from chat_templates.events import Event, TokenScore, TurnEnd
from chat_templates.parser import CheckError, TurnParser
from chat_templates.resampling import Resampler
from decoding.job import FinishReason, Job, Output
from decoding.sampling import Logprobs
from decoding.vocabulary import Vocabulary


class Turn:
    def __init__(self, job: Job, new_parser: Callable[[], TurnParser], vocabulary: Vocabulary) -> None:
        self._job = job
        self._new_parser = new_parser
        self._vocabulary = vocabulary
        self._parser = new_parser()
        self._resampler = None if job.matcher is None else Resampler(job.matcher, vocabulary)
        self._token_ids: list[int] = []
        self._num_fixed = 0  # tokens that have been sent, and can no longer be taken back
        self._held_scores: list[TokenScore] = []  # of the tokens after those
        self._num_cached_tokens = 0
        self.failure: CheckError | None = None  # set when the job must be dropped and the turn resumed
        self.has_ended = False

    def read(self, output: Output) -> list[Event]:
        """Events up to the output's end, the turn's end, or a failed check."""
        events: list[Event] = []
        if self._resampler is None or not self._resampler.num_failures:  # a resumed job reads its own first try
            self._num_cached_tokens = output.num_cached_tokens
        try:
            for index, token_id in enumerate(output.token_ids):
                if token_id in self._vocabulary.end_ids and not self._job.ignore_end:
                    return events + self._end("stop", num_end_tokens=1)
                self._token_ids.append(token_id)
                if output.logprobs:
                    self._held_scores.append(self._score(token_id, output.logprobs[index]))
                new_events = self._parser.feed(token_id)
                events += new_events if self._parser.is_holding else self._fix_tokens() + new_events
                if self._parser.ending is not None:
                    return events + self._end(self._parser.ending)
            if output.finish_reason is not None:
                events += self._end(output.finish_reason)
        except CheckError as error:
            self.failure = error
        return events

    def resume(self) -> Job:
        """The job that goes on from before the offending value. Raises the failure if there is none to try."""
        assert self.failure is not None and self._resampler is not None
        resumed = self._resampler.go_back(self._token_ids, self._num_fixed, self.failure.span)
        if resumed is None:
            raise self.failure
        num_kept, constraint = resumed
        del self._token_ids[num_kept:], self._held_scores[num_kept - self._num_fixed :]
        self._parser, self.failure = self._new_parser(), None
        for token_id in self._token_ids:
            self._parser.feed(token_id)  # these events have been sent
        # With the same noise, the model would walk the same path right up to the ban.
        sampling = replace(self._job.sampling, seed=self._job.sampling.seed + (self._resampler.num_failures << 48))
        return replace(self._job, reply_ids=list(self._token_ids), matcher=constraint, sampling=sampling)

    def _end(self, reason: FinishReason, num_end_tokens: int = 0) -> list[Event]:
        parser = self._parser
        events = parser.finish(reason)
        ending = TurnEnd(
            "calls" if reason == "stop" and parser.num_calls else reason,
            len(self._token_ids) + num_end_tokens,
            parser.num_reasoning_tokens,
            self._num_cached_tokens,
        )
        self.has_ended = True
        return [*self._fix_tokens(), *events, ending]

    def _fix_tokens(self) -> list[Event]:
        scores: list[Event] = [*self._held_scores]
        self._num_fixed, self._held_scores = len(self._token_ids), []
        return scores

    def _score(self, token_id: int, logprobs: Logprobs) -> TokenScore:
        spell = self._vocabulary.spell
        return TokenScore(spell(token_id), logprobs.chosen, [(spell(i), logprob) for i, logprob in logprobs.top])
