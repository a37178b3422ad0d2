"""What a client may ask to be told of each token: its logprobs, and how it came about."""

from chat_templates.events import Event, TokenScore, TokenTrace
from decoding.job import Output
from decoding.vocabulary import Vocabulary


class TokenReporter:
    """Follows one turn. The engine counts each job's steps from 0, and a turn may take several jobs."""

    def __init__(self, vocabulary: Vocabulary, is_traced: bool) -> None:
        self._spell = vocabulary.spell
        self._is_traced = is_traced
        self._first_step = self._last_step = 0

    def begin_job(self) -> None:
        self._first_step = self._last_step

    def report(self, output: Output, index: int, wanted_id: int | None) -> list[Event]:
        events: list[Event] = []
        if output.logprobs:
            logprobs = output.logprobs[index]
            top = [(self._spell(token_id), logprob) for token_id, logprob in logprobs.top]
            events.append(TokenScore(self._spell(output.token_ids[index]), logprobs.chosen, top))
        if output.origins:
            kind, step = output.origins[index]
            self._last_step = self._first_step + step
            wanted = None if wanted_id is None else self._spell(wanted_id)
            events.append(TokenTrace(self._spell(output.token_ids[index]), kind, self._last_step, wanted))
        return events

    def report_conflict(self, own_text: bytes) -> list[Event]:
        return [TokenTrace(b"", "conflict", self._last_step, own_text)] if self._is_traced else []
