"""Runs a model's Jinja template on a conversation."""

import datetime
import itertools
import re
from collections.abc import Iterator
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from chat_templates.prompt.cache import PromptCache
from chat_templates.prompt.messages import Catalog, Json
from chat_templates.prompt.sandbox import make_sandbox
from chat_templates.prompt.tool_loops import MEMO_NAME, CatalogMemo, ToolLoopWrapper

# A template is a program, and fails on odd input in all the ways that Python does.
TEMPLATE_ERRORS = (
    jinja2.TemplateError,
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


class Renderer:
    """`render_plain` goes through transformers. `render` gives the same text without repeating work on the tools.

    The template always sees the whole conversation, as many show a message differently once others follow it.
    """

    def __init__(self, tokenizer: Any, cache: PromptCache) -> None:
        self._tokenizer, self._cache = tokenizer, cache
        # A model may have one template for tools and another for the rest.
        self.source = _without_time_of_day(tokenizer.get_chat_template())
        self._tools_source = _without_time_of_day(tokenizer.get_chat_template(tools=[]))
        # Without tools, some templates need None, as a list prints their tool instructions. Others fail on None.
        self._no_tools: list[Json] | None = None
        question = [{"role": "user", "content": "Hello."}]
        self._no_tools = None if self.probe(question, None, {}) else []
        try:
            self.render_plain(question, None, {})
            self._environment = make_sandbox(self.source)
            numbers = itertools.count()
            self._compiled = {source: self._compile(source, numbers) for source in (self.source, self._tools_source)}
        except TEMPLATE_ERRORS as error:
            raise ValueError(f"its chat template fails on a plain question: {error}") from None
        self._variables = {**tokenizer.special_tokens_map, "documents": None}
        self._has_own_renderer = type(tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template

    def render(self, messages: list[Json], catalog: Catalog | None, options: Json, cache_scope: str) -> str:
        tools = catalog.tools if catalog else None
        if self._has_own_renderer or options["continue_final_message"]:
            return self.render_plain(messages, tools, options)
        # These are the variables that transformers sets. It would first make a deep copy of each.
        variables = self._variables | options
        del variables["continue_final_message"]
        variables["messages"] = [
            {"thinking": message["reasoning_content"], **message} if "reasoning_content" in message else message
            for message in messages
        ]
        variables["tools"] = tools or self._no_tools
        variables[MEMO_NAME] = CatalogMemo(self._cache, cache_scope, catalog, self._environment.globals)
        return self._compiled[self._source_for(messages, tools)].render(variables)

    def render_plain(self, messages: list[Json], tools: list[Json] | None, options: Json) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools or self._no_tools,
            chat_template=self._source_for(messages, tools),
            tokenize=False,
            **{"add_generation_prompt": True, **options},
        )

    def probe(self, messages: list[Json], tools: list[Json] | None, options: Json) -> str:
        """Empty if the template refuses them."""
        try:
            return self.render_plain(messages, tools, options)
        except TEMPLATE_ERRORS:
            return ""

    def _source_for(self, messages: list[Json], tools: list[Json] | None) -> str:
        uses_tools = tools or any("tool_calls" in message or message["role"] == "tool" for message in messages)
        return self._tools_source if uses_tools else self.source

    def _compile(self, source: str, loop_numbers: Iterator[int]) -> jinja2.Template:
        tree = self._environment.parse(source)
        wrapped = ToolLoopWrapper(tree, loop_numbers).visit(tree).set_lineno(1).set_environment(self._environment)
        return self._environment.from_string(wrapped)


def _without_time_of_day(source: str) -> str:
    """Templates see the date with the time set to 00:00, so that the prefix cache holds all day."""

    def at_midnight(call: re.Match[str]) -> str:
        return re.sub("%[HIMSfpXTRr]", lambda code: datetime.time().strftime(code[0]), call[0].replace("%c", "%x"))

    return re.sub(r"strftime_now\(.*?\)", at_midnight, source)
