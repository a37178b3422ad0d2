"""What a client may ask to be told of each token: its logprobs, and how it came about."""

from chat_templates.events import Event, TokenScore, TokenTrace
from decoding.job import Job, Output
from decoding.vocabulary import Vocabulary


class TokenReporter:
    """Follows one job. A traced job needs at least one top logprob: that is the token which the model wanted."""

    def __init__(self, job: Job, vocabulary: Vocabulary, num_top_logprobs: int | None, first_step: int) -> None:
        self._matcher = job.matcher.copy() if job.is_traced and job.matcher is not None else None
        self._spell = vocabulary.spell
        self._num_top_logprobs = num_top_logprobs  # as the client asked
        self._first_step = self.last_step = first_step

    def report(self, output: Output, index: int) -> list[Event]:
        """For each token in turn."""
        if not output.logprobs:
            return []
        token_id, logprobs, spell = output.token_ids[index], output.logprobs[index], self._spell
        events: list[Event] = []
        if self._num_top_logprobs is not None:
            top = [(spell(i), logprob) for i, logprob in logprobs.top[: self._num_top_logprobs]]
            events.append(TokenScore(spell(token_id), logprobs.chosen, top))
        if output.origins:
            likeliest, wanted = logprobs.top[0][0], None
            if self._matcher is not None:
                wanted = None if self._matcher.allows(likeliest) else spell(likeliest)
                self._matcher.consume([token_id])
            self.last_step = self._first_step + output.origins[index].step
            events.append(TokenTrace(spell(token_id), output.origins[index].kind, self.last_step, wanted))
        return events
