"""Renders a request through the model's chat template, into token ids."""

import datetime
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jinja2

from chat_templates.formats.bound import BoundFormat
from chat_templates.formats.markers import Thinking
from chat_templates.prompt.escaping import Escaper
from chat_templates.prompt.messages import Json, template_messages, template_tools
from chat_templates.prompt.reasoning import ReasoningTags, reasoning_options
from chat_templates.prompt.template_probes import find_traits, reply_opening
from chat_templates.prompt.workarounds import fit_to_template, in_strict_order
from chat_templates.request import ContextOverflowError, RequestError, TurnRequest
from decoding.vocabulary import Vocabulary

_SLICE_LENGTH = 2**18
# A template is a program, and fails on odd input in all the ways that Python does.
_TEMPLATE_ERRORS = (
    jinja2.TemplateError,
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    thinking: Thinking | None  # None if the turn cannot hold reasoning


class ChatTemplate:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, max_tokens: int, call_format: str | None = None) -> None:
        self._tokenizer = tokenizer
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        self._vocabulary = vocabulary
        self._escaper = Escaper(vocabulary)
        self._max_tokens = max_tokens
        # Options must not reach the renderer's own parameters, such as `chat_template`.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_options = {
            *parameters,
            "self",
            "messages",
            "conversations",
            *tokenizer.SPECIAL_TOKENS_ATTRIBUTES,
        }
        source = self._plain_source = _without_time_of_day(tokenizer.get_chat_template())
        self._tools_source = _without_time_of_day(tokenizer.get_chat_template(tools=[]))
        # Without tools, some templates need None, as a list prints their tool instructions. Others fail on None.
        self._no_tools: list[Json] | None = None
        question = [{"role": "user", "content": "Hello."}]
        self._no_tools = None if self._probe(question, None, {}) else []
        try:
            self._apply(question, None, {})
        except _TEMPLATE_ERRORS as error:
            raise ValueError(f"its chat template fails on a plain question: {error}") from None
        self._traits = find_traits(self._probe, source, call_format)
        self._reasoning = ReasoningTags(source, vocabulary)
        # The mask forbids control tokens in a reply's text, so any that open every reply go into the prompt.
        opening = reply_opening(self._probe)
        is_needed = not self._reasoning.markers and opening.endswith(tuple(vocabulary.control_ids))
        self._reply_opening = opening if is_needed else ""
        self.calls = BoundFormat(self._traits.call_format, vocabulary)
        prompt = "the template's own prompt" if self._traits.shows_tools else "the built-in prompt"
        self.description = f"{self.calls.format.name} calls, through {prompt}"

    def render(self, request: TurnRequest, cache_scope: str = "") -> Prompt:
        """Refuses only a prompt that is far too long to be worth tokenizing. The caller checks the exact length."""
        if reserved := self._reserved_options & request.template_options.keys():
            raise RequestError(f"The template option '{min(reserved)}' cannot be set.", "template_options")
        text, thinking = self._reasoning.finish_prompt(self._render(request), request)
        self._refuse_if_huge(self._escaper.unescape(text))
        return Prompt(self._escaper.encode(text), thinking)

    def encode_raw(self, text: str, adds_special_tokens: bool) -> list[int]:
        """For a client that writes the whole prompt itself, control tokens and all."""
        self._refuse_if_huge(text)
        tokenizer = self._tokenizer.backend_tokenizer
        return tokenizer.encode_batch_fast([text], add_special_tokens=adds_special_tokens)[0].ids

    def decode_raw(self, token_ids: list[int]) -> str:
        return self._tokenizer.backend_tokenizer.decode(token_ids, skip_special_tokens=False)

    def _render(self, request: TurnRequest) -> str:
        opens_reply = request.adds_generation_prompt and not request.continues_last_message
        options = {
            **reasoning_options(request, self._traits.efforts),
            **self._escaper.escape(request.template_options),
            "add_generation_prompt": opens_reply,
            "continue_final_message": request.continues_last_message,
        }
        for messages, tools in self._attempts(request):
            try:
                return self._apply(messages, tools, options) + self._reply_opening * opens_reply
            except _TEMPLATE_ERRORS as error:
                cause = self._escaper.unescape(str(error))
        raise RequestError(f"The model's chat template refuses this conversation: {cause}", "messages")

    def _attempts(self, request: TurnRequest) -> Iterator[tuple[list[Json], list[Json] | None]]:
        """The conversation as it is, then in the strictest shape, then with the built-in prompt for its tools."""
        escaped = self._escaper.escape(template_messages(request)), self._escaper.escape(template_tools(request.tools))
        messages, tools = fit_to_template(*escaped, self._traits)
        yield messages, tools
        yield in_strict_order(messages), tools
        messages, tools = fit_to_template(
            *escaped, replace(self._traits, shows_tools=False, shows_calls=False, shows_results=False)
        )
        yield in_strict_order(messages), tools

    def _apply(self, messages: list[Json], tools: list[Json] | None, options: Json) -> str:
        # A model may have one template for tools and another for the rest.
        uses_tools = tools or any("tool_calls" in message or message["role"] == "tool" for message in messages)
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools or self._no_tools,
            chat_template=self._tools_source if uses_tools else self._plain_source,
            tokenize=False,
            **{"add_generation_prompt": True, **options},
        )

    def _probe(self, messages: list[Json], tools: list[Json] | None, options: Json) -> str:
        try:
            return self._apply(messages, tools, options)
        except _TEMPLATE_ERRORS:
            return ""

    def _refuse_if_huge(self, text: str) -> None:
        """Tokenizing takes hundreds of bytes for each token, so a long text is first counted in slices."""
        num_tokens = 0
        for start in range(0, len(text) - _SLICE_LENGTH, _SLICE_LENGTH):
            num_tokens += len(self._vocabulary.encode(text[start : start + _SLICE_LENGTH]))
            if num_tokens > 2 * self._max_tokens:  # a wide margin, as slices and unaliased markers overcount
                raise ContextOverflowError(max(num_tokens // 2, self._max_tokens), self._max_tokens, is_exact=False)


def _without_time_of_day(source: str) -> str:
    """Templates see the date with the time set to 00:00, so that the prefix cache holds all day."""

    def at_midnight(call: re.Match[str]) -> str:
        return re.sub("%[HIMSfpXTRr]", lambda code: datetime.time().strftime(code[0]), call[0].replace("%c", "%x"))

    return re.sub(r"strftime_now\(.*?\)", at_midnight, source)
