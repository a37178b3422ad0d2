"""Renders a request through the model's chat template, into token ids."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from chat_templates.formats.bound import BoundFormat
from chat_templates.formats.markers import Thinking
from chat_templates.prompt.cache import PromptCache
from chat_templates.prompt.encoder import PromptEncoder
from chat_templates.prompt.escaping import Escaper
from chat_templates.prompt.messages import Catalog, Json, arranged_messages, as_template_message, template_tools
from chat_templates.prompt.reasoning import ReasoningTags, reasoning_options
from chat_templates.prompt.renderer import TEMPLATE_ERRORS, Renderer
from chat_templates.prompt.template_probes import TemplateTraits, find_traits, reply_opening
from chat_templates.prompt.workarounds import fit_to_template, in_strict_order, tool_instructions, with_instructions
from chat_templates.request import Message, RequestError, Tool, TurnRequest, tools_digest
from decoding.vocabulary import Vocabulary

_CACHE_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    thinking: Thinking | None  # None if the turn cannot hold reasoning


class ChatTemplate:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, max_tokens: int, call_format: str | None = None) -> None:
        self._tokenizer = tokenizer
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        self._cache = PromptCache(_CACHE_BYTES)
        self._escaper = Escaper(vocabulary)
        self._renderer = Renderer(tokenizer, self._cache)
        self._encoder = PromptEncoder(tokenizer, vocabulary, self._escaper, self._cache, max_tokens)
        # Options must not reach the renderer's own parameters, such as `chat_template`.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_options = {
            *parameters,
            "self",
            "messages",
            "conversations",
            *tokenizer.SPECIAL_TOKENS_ATTRIBUTES,
        }
        self._traits = find_traits(self._renderer.probe, self._renderer.source, call_format)
        self._reasoning = ReasoningTags(self._renderer.source, vocabulary)
        # The mask forbids control tokens in a reply's text, so any that open every reply go into the prompt.
        opening = reply_opening(self._renderer.probe)
        is_needed = not self._reasoning.markers and opening.endswith(tuple(vocabulary.control_ids))
        self._reply_opening = opening if is_needed else ""
        self.calls = BoundFormat(self._traits.call_format, vocabulary)
        prompt = "the template's own prompt" if self._traits.shows_tools else "the built-in prompt"
        self.description = f"{self.calls.format.name} calls, through {prompt}"

    def render(self, request: TurnRequest, cache_scope: str = "") -> Prompt:
        """Refuses only a prompt that is far too long to be worth tokenizing. The caller checks the exact length."""
        if reserved := self._reserved_options & request.template_options.keys():
            raise RequestError(f"The template option '{min(reserved)}' cannot be set.", "template_options")
        text, thinking = self._reasoning.finish_prompt(self._render(request, cache_scope), request)
        return Prompt(self._encoder.encode(text, cache_scope), thinking)

    def encode_raw(self, text: str, adds_special_tokens: bool) -> list[int]:
        """For a client that writes the whole prompt itself, control tokens and all."""
        self._encoder.refuse_if_huge(text)
        tokenizer = self._tokenizer.backend_tokenizer
        return tokenizer.encode_batch_fast([text], add_special_tokens=adds_special_tokens)[0].ids

    def decode_raw(self, token_ids: list[int]) -> str:
        return self._tokenizer.backend_tokenizer.decode(token_ids, skip_special_tokens=False)

    def _render(self, request: TurnRequest, scope: str) -> str:
        opens_reply = request.adds_generation_prompt and not request.continues_last_message
        options = {
            **reasoning_options(request, self._traits.efforts),
            **self._escaper.escape(request.template_options),
            "add_generation_prompt": opens_reply,
            "continue_final_message": request.continues_last_message,
        }
        for messages, catalog in self._attempts(request, scope):
            try:
                return self._renderer.render(messages, catalog, options, scope) + self._reply_opening * opens_reply
            except TEMPLATE_ERRORS as error:
                cause = self._escaper.unescape(str(error))
        raise RequestError(f"The model's chat template refuses this conversation: {cause}", "messages")

    def _attempts(self, request: TurnRequest, scope: str) -> Iterator[tuple[list[Json], Catalog | None]]:
        """The conversation as it is, then in the strictest shape, then with the built-in prompt for its tools."""
        escaped = self._cache.get_all(scope, arranged_messages(request), self._escape_messages)
        catalog = self._catalog(request.tools, scope) if request.tools else None

        def fit(traits: TemplateTraits) -> tuple[list[Json], Catalog | None]:
            if catalog is None or traits.shows_tools:
                return fit_to_template(escaped, catalog is not None, traits), catalog
            key = (catalog.digest, "instructions")
            instructions = self._cache.get(scope, key, lambda: tool_instructions(catalog.tools, traits))
            return fit_to_template(with_instructions(escaped, instructions), False, traits), None

        messages, shown = fit(self._traits)
        yield messages, shown
        yield in_strict_order(messages), shown
        messages, shown = fit(replace(self._traits, shows_tools=False, shows_calls=False, shows_results=False))
        yield in_strict_order(messages), shown

    def _escape_messages(self, messages: list[Message]) -> list[Json]:
        return [self._escaper.escape(as_template_message(message)) for message in messages]

    def _catalog(self, tools: tuple[Tool, ...], scope: str) -> Catalog:
        digest = tools_digest(tools)
        return self._cache.get(scope, digest, lambda: Catalog(self._escaper.escape(template_tools(tools)), digest))
