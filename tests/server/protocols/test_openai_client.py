"""The official client against the real model."""

import json
import re
import subprocess
import sys
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.models import SMOLLM
from tests.servers import SHARED, serving, tool, user

WEATHER = tool(
    "get_weather",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    description="Get the current weather in a city.",
)
PRODUCTS = tool(
    "search_products",
    {
        "type": "object",
        "properties": {"query": {"type": "string"}, "max_price": {"type": "number"}},
        "required": ["query"],
    },
    description="Search the shop's products.",
)
TOOLS = [WEATHER, PRODUCTS]

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Forecast(BaseModel):
    """Get the forecast for a city."""

    city: str
    days: int
    unit: Literal["celsius", "fahrenheit"]


class Person(BaseModel):
    name: str
    age: int


def ask(server, stream, **request):
    request = {"model": "gpt-4o", "temperature": 0, "max_tokens": 120, **request}
    if not stream:
        return server.client.chat.completions.create(**request).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def calls(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or []]


def answer(messages, choice, results):
    messages.append(choice.message)
    for call, result in zip(choice.message.tool_calls, results, strict=True):
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})


@both_ways
def test_weather_and_products_loop(granite, stream):
    messages = user("What is the weather in Oslo and in Lima?")
    choice = ask(granite, stream, messages=messages, tools=TOOLS)
    assert calls(choice) == [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Lima"})]
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)

    answer(messages, choice, [{"celsius": 4, "sky": "rain"}, {"celsius": 23, "sky": "clear"}])
    choice = ask(granite, stream, messages=messages, tools=TOOLS)
    assert (choice.finish_reason, calls(choice)) == ("stop", [])
    assert "23" in choice.message.content

    messages += [choice.message, *user("Search the shop for an umbrella under 30 dollars.")]
    choice = ask(granite, stream, messages=messages, tools=TOOLS)
    assert calls(choice) == [("search_products", {"query": "umbrella", "max_price": 30})]

    answer(messages, choice, [{"error": "The shop is closed for maintenance."}])
    assert "maintenance" in ask(granite, stream, messages=messages, tools=TOOLS).message.content


def allowed(mode, *tools):
    named = [{"type": "function", "function": {"name": t["function"]["name"]}} for t in tools]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}


@both_ways
@pytest.mark.parametrize(
    ("text", "options", "names", "finish_reason"),
    [
        ("Say hello.", {"tool_choice": "auto"}, [], "stop"),
        ("What is the weather in Oslo?", {"tool_choice": "none"}, [], "stop"),
        ("Say hello to Oslo.", {"tool_choice": "required", "tools": [WEATHER]}, ["get_weather"], "tool_calls"),
        (
            "What is the weather in Oslo?",
            {"tool_choice": {"type": "function", "function": {"name": "search_products"}}},
            ["search_products"],
            "stop",
        ),
        (
            "What is the weather in Oslo?",
            {"tool_choice": allowed("required", PRODUCTS)},
            ["search_products"],
            "tool_calls",
        ),
        ("What is the weather in Oslo?", {"tool_choice": allowed("auto", WEATHER)}, ["get_weather"], "tool_calls"),
        ("What is the weather in Oslo and in Lima?", {"parallel_tool_calls": False}, ["get_weather"], "tool_calls"),
    ],
    ids=["auto", "none", "required", "named", "allowed required", "allowed auto", "not parallel"],
)
def test_tool_choice(granite, stream, text, options, names, finish_reason):
    choice = ask(granite, stream, messages=user(text), **{"tools": TOOLS, **options})
    assert ([name for name, _ in calls(choice)], choice.finish_reason) == (names, finish_reason)
    assert bool(choice.message.content) != bool(names)
    assert "<tool_call>" not in (choice.message.content or "")


def test_parse_and_stream_with_pydantic_models(granite):
    completions = granite.client.chat.completions
    common = {"model": "gpt-4o", "temperature": 0, "response_format": Person}
    extract = {"messages": user("Extract the person: Ada is 36 years old."), **common}
    call = {
        "messages": user("Get the 3 day forecast for Oslo in celsius."),
        "tools": [openai.pydantic_function_tool(Forecast)],
        **common,
    }
    person, forecast = Person(name="Ada", age=36), Forecast(city="Oslo", days=3, unit="celsius")

    assert completions.parse(**extract).choices[0].message.parsed == person
    assert completions.parse(**call).choices[0].message.tool_calls[0].function.parsed_arguments == forecast
    with completions.stream(**extract) as events:
        assert [event.parsed for event in events if event.type == "content.done"] == [person]
    with completions.stream(**call) as events:
        assert [e.parsed_arguments for e in events if e.type == "tool_calls.function.arguments.done"] == [forecast]


def test_json_object(granite):
    choice = ask(
        granite, False, messages=user("Ada is 36. Give name and age."), response_format={"type": "json_object"}
    )
    assert json.loads(choice.message.content)["name"] == "Ada"


def test_the_printed_curl_command_makes_a_call(granite):
    command = re.search(r"^curl .*", granite.log, re.MULTILINE)[0]
    reply = json.loads(subprocess.run(command, shell=True, capture_output=True, check=True).stdout)
    assert reply["model"] == "ibm-granite/granite-4.0-350m"
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "Oslo"}'


@pytest.mark.slow
def test_a_template_without_tools_gets_the_built_in_one():
    with serving(SMOLLM, "--on-conflict", "force") as server:  # it is too small to fill in arguments unaided
        request = {"messages": user("Weather in Oslo?"), "tools": [WEATHER], "parallel_tool_calls": False}
        assert "hermes-array calls, through the built-in prompt" in server.log
        for stream in (False, True):
            assert [name for name, _ in calls(ask(server, stream, **request, tool_choice="required"))] == [
                "get_weather"
            ]


@pytest.mark.skipif(not SHARED.exists(), reason="needs the shared cases")
@pytest.mark.slow
def test_reported_cases(granite, tmp_path):
    cases = list(map(json.loads, (SHARED / "data/cases/reported.jsonl").read_text().splitlines()))
    for case in cases:
        # They test the mask. Some require a call and ask for a value that the schema forbids.
        case["request"]["on_conflict"] = "force"
    (tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    command = [sys.executable, SHARED / "tools/cases.py", granite.root, tmp_path / "cases.jsonl"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
