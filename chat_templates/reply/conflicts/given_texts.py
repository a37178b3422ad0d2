"""Tells a text that the model was given from one that it made up. Only the first carries a user's meaning for sure."""

import re
from functools import cached_property

from chat_templates.request import TurnRequest


class GivenTexts:
    def __init__(self, request: TurnRequest) -> None:
        self._messages = request.messages

    def has(self, text: str, is_whole: bool = True) -> bool:
        """As whole words, in any letter case. Without `is_whole`, the last word may go on."""
        return re.search(rf"(?<!\w){re.escape(text.casefold())}" + r"(?!\w)" * is_whole, self._text) is not None

    @cached_property
    def _text(self) -> str:
        return "\n".join(message.content for message in self._messages if message.role != "assistant").casefold()
