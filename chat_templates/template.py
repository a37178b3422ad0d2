"""Renders a request through the model's chat template, into token ids."""

import inspect
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2

from chat_templates.escaping import Escaper
from chat_templates.formats.hermes import HermesFormat
from chat_templates.history import template_messages, template_tools
from chat_templates.markers import Marker, Thinking
from chat_templates.request import Call, Message, RequestError, Tool, TurnRequest
from decoding.vocabulary import Vocabulary

_PROBE_TOOL = Tool("probe_tool", "probe_description", {"type": "object", "properties": {"a": {"type": "integer"}}})
_PROBE_CALL = Call("probe0001", _PROBE_TOOL.name, '{"a": 1}')
_PROBE = TurnRequest(
    (Message("user", "Go."), Message("assistant", calls=(_PROBE_CALL,)), Message("tool", "probe_result")),
    (_PROBE_TOOL,),
)


class NoTemplateError(Exception):
    """The model has no chat template."""


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    thinking: Thinking | None  # None if the turn cannot hold reasoning


class ChatTemplate:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, max_tokens: int) -> None:
        if not tokenizer.chat_template:
            raise NoTemplateError("it has no chat template; serve its instruction-tuned version instead")
        self._tokenizer = tokenizer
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
        self.call_format = HermesFormat(vocabulary)
        self._plain_source: str = tokenizer.get_chat_template()
        self._tools_source: str | None = tokenizer.get_chat_template(tools=template_tools(_PROBE.tools))
        self.description = f"{self.call_format.name} calls, through the model's own template"
        if not self._shows_calls(self._tools_source):
            if "<|im_start|>" in self._plain_source:
                self._tools_source = (files("chat_templates.formats") / "hermes_chatml.jinja").read_text("utf-8")
                self.description = f"{self.call_format.name} calls, through the built-in ChatML template"
            else:
                self._tools_source = None
                self.description = "no tool calls: the model's template has an unsupported call format"

    def render(self, request: TurnRequest) -> Prompt:
        uses_tools = request.tools or any(message.calls or message.role == "tool" for message in request.messages)
        source = self._tools_source if uses_tools else self._plain_source
        if source is None:
            raise RequestError("This model's chat template has no supported tool-call format.", "tools")
        if reserved := self._reserved_options & request.template_options.keys():
            raise RequestError(f"The template option '{min(reserved)}' cannot be set.", "template_options")
        try:
            text = self._render(source, request)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            cause = self._escaper.unescape(str(error))
            raise RequestError(f"The model's chat template refuses this conversation: {cause}", "messages") from None
        # A bound that needs no tokenizer, so that a huge prompt is refused quickly.
        self._check_length(len(self._escaper.unescape(text)) // self._vocabulary.max_token_bytes, "at least ")
        token_ids = self._escaper.encode(text)
        self._check_length(len(token_ids))
        return Prompt(token_ids, self._thinking(text, request))

    def _render(self, source: str | None, request: TurnRequest) -> str:
        return self._tokenizer.apply_chat_template(
            self._escaper.escape(template_messages(request)),
            tools=self._escaper.escape(template_tools(request.tools)),
            chat_template=source,
            add_generation_prompt=request.adds_generation_prompt and not request.continues_last_message,
            continue_final_message=request.continues_last_message,
            tokenize=False,
            **self._escaper.escape(request.template_options),
        )

    def _shows_calls(self, source: str | None) -> bool:
        try:
            text = self._render(source, _PROBE)
        except (jinja2.TemplateError, TypeError):
            return False
        call = self.call_format.write(_PROBE_CALL.name, _PROBE_CALL.arguments)
        return all(part in text for part in ("probe_description", call, "probe_result"))

    def _check_length(self, num_tokens: int, qualifier: str = "") -> None:
        if num_tokens >= self._max_tokens:
            # Clients recognise an overflow by these opening words.
            raise RequestError(
                f"This model's maximum context length is {self._max_tokens} tokens. The prompt has "
                f"{qualifier}{num_tokens} tokens, which leaves no room for a reply.",
                "messages",
                "context_length_exceeded",
            )

    def _thinking(self, text: str, request: TurnRequest) -> Thinking | None:
        """Read from the template: some vocabularies have these tokens although the model never reasons."""
        opener, closer = (Marker.find(name, self._vocabulary) for name in ("<think>", "</think>"))
        ending = text.rstrip()
        if opener.text not in self._plain_source or ending.endswith(closer.text) or request.continues_last_message:
            return None
        return Thinking(opener, closer, is_open=ending.endswith(opener.text))
