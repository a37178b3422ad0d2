"""A real conflict, as each protocol's own client sees it."""

import anthropic
import openai
import pytest

from tests.servers import tool, user

SCHEMA = {"properties": {"amount": {"type": "integer", "maximum": 1000}}, "required": ["amount"]}
ASKED = user("Refund 2500.")


def test_each_protocol_lists_the_same_conflict_and_counts_the_retry(granite):
    options = {"model": "x", "temperature": 0}
    chat = granite.client.chat.completions.create(**options, messages=ASKED, tools=[tool("refund", SCHEMA)])
    tools = [{"type": "function", "name": "refund", "parameters": SCHEMA}]
    response = granite.client.responses.create(**options, input=ASKED, tools=tools)
    message = anthropic.Anthropic(base_url=granite.root, api_key="unused").messages.create(
        model="x",
        max_tokens=200,
        messages=ASKED,
        tools=[{"name": "refund", "input_schema": SCHEMA}],
        extra_body=options,
    )
    assert chat.choices[0].conflicts[0] == response.conflicts[0] == message.conflicts[0]
    assert (response.conflicts[0]["wanted"], response.conflicts[0]["keyword"]) == (2500, "maximum")

    def create(on_conflict):
        more = {"tool_choice": "required", "extra_body": {"on_conflict": on_conflict}}
        return granite.client.responses.create(**options, input=ASKED, tools=tools, **more)

    assert create("force").usage.input_tokens < response.usage.input_tokens == chat.usage.prompt_tokens
    with pytest.raises(openai.BadRequestError) as raised:
        create("error")
    assert (raised.value.code, raised.value.body["conflicts"][0]["outcome"]) == ("tool_call_failed", "failed")
