"""Translates a request's reasoning settings into template options, and finds the template's reasoning tags."""

from chat_templates.formats.markers import Marker, Thinking
from chat_templates.prompt.messages import Json
from chat_templates.prompt.template_probes import EFFORTS
from chat_templates.request import TurnRequest, thinking_budget
from decoding.vocabulary import Vocabulary

_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>"))


def reasoning_options(request: TurnRequest, known_efforts: tuple[str, ...]) -> Json:
    """An effort that the template does not know becomes the nearest that it does."""
    effort = request.reasoning_effort
    if thinking_budget(request) == 0:
        return {"enable_thinking": False}
    options: Json = {} if effort is None and request.thinking_budget is None else {"enable_thinking": True}
    if effort in EFFORTS and known_efforts:
        rank = EFFORTS.index(effort)
        options["reasoning_effort"] = min(reversed(known_efforts), key=lambda known: abs(EFFORTS.index(known) - rank))
    return options


class ReasoningTags:
    """Found in the template's source, as some vocabularies have these tokens although the model never reasons."""

    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        names = next((pair for pair in _TAGS if pair[0] in source), ())
        self.markers = [Marker.find(name, vocabulary) for name in names]

    def finish_prompt(self, text: str, request: TurnRequest) -> tuple[str, Thinking | None]:
        """Closes an open reasoning block if reasoning is off. Also returns the block that the reply may hold."""
        if not self.markers or request.continues_last_message:
            return text, None
        (opener, closer), ending = self.markers, text.rstrip()
        is_open = ending.endswith(opener.text)
        if is_open and thinking_budget(request) == 0:
            return f"{text}\n{closer.text}\n\n", None
        return text, None if ending.endswith(closer.text) else Thinking(opener, closer, is_open)
