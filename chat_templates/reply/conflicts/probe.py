"""Follows the model while it writes on without the mask, from an overruled token or a value that failed its check."""

from collections.abc import Callable

from chat_templates.reply.conflicts.judge import Verdict
from decoding.job import FinishReason

# Most probes take a few tokens. But a retry shows the model its whole call, and it might copy a value that was cut off.
MAX_PROBE_TOKENS = 2048


class Probe:
    """Its text and its repair both begin at the start of the open call or answer."""

    def __init__(self, text: bytes, judge: Callable[[bytes, FinishReason | None], Verdict]) -> None:
        self.text = text
        self.token_ids: list[int] = []
        self.picked_id: int | None = None  # what the mask chose in place of the first of them
        self.finish_reason: FinishReason | None = None  # set once the model will write no more
        self._judge = judge
        self._num_judged_tokens = 0

    def extend(self, token_ids: list[int], text: bytes, has_ended: bool) -> None:
        self.token_ids += token_ids
        self.text += text
        if has_ended or len(self.token_ids) >= MAX_PROBE_TOKENS:
            self.finish_reason = "stop" if has_ended else "length"

    @property
    def is_verdict_due(self) -> bool:
        """A verdict reads the whole text, so one for each token of a long probe would take quadratic time."""
        return len(self.token_ids) > self._num_judged_tokens + self._num_judged_tokens // 16

    def verdict(self) -> Verdict:
        """Raises ConflictError."""
        self._num_judged_tokens = len(self.token_ids)
        return self._judge(self.text, self.finish_reason)
