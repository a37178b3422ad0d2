"""Agent frameworks against the real model, with only the base URL, the key and the model's name set."""

import asyncio
import json
import subprocess
from pathlib import Path

import openai
import pytest
from pydantic import BaseModel

pytestmark = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

KEY, QUESTION, INTRODUCTION = "s3cret", "What is the weather in Oslo?", "My name is Ada and I am 36 years old."


class Person(BaseModel):
    name: str
    age: int


@pytest.fixture
def get_weather():
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return "17 degrees and sunny"

    yield get_weather
    assert cities == ["Oslo"]


def test_openai_agents(granite, get_weather, stream):
    from agents import Agent, ModelSettings, Runner, function_tool, set_default_openai_client

    async def run():
        set_default_openai_client(openai.AsyncOpenAI(base_url=granite.url, api_key=KEY), use_for_tracing=False)
        agent = Agent("Ada", model="gpt-4o", tools=[function_tool(get_weather)], model_settings=ModelSettings(0))
        if not stream:
            return await Runner.run(agent, QUESTION)
        result = Runner.run_streamed(agent, QUESTION)
        assert len([event async for event in result.stream_events()]) > 10
        return result

    assert "17" in asyncio.run(run()).final_output


@pytest.fixture
def run_pydantic_agent(granite, stream, monkeypatch):
    from pydantic_ai import Agent

    for vendor, url in (("OPENAI", granite.url), ("ANTHROPIC", granite.root)):
        monkeypatch.setenv(f"{vendor}_BASE_URL", url)
        monkeypatch.setenv(f"{vendor}_API_KEY", KEY)

    async def run(name, question, **options):
        agent = Agent(name, model_settings={"temperature": 0}, **options)
        if not stream:
            return (await agent.run(question)).output
        async with agent.run_stream(question) as result:
            return await result.get_output()

    return lambda *arguments, **options: asyncio.run(run(*arguments, **options))


@pytest.mark.parametrize("name", ["openai:gpt-4o", "openai-chat:gpt-4o", "anthropic:claude-sonnet-4-5"])
def test_pydantic_ai(run_pydantic_agent, get_weather, name):
    assert "17" in run_pydantic_agent(name, QUESTION, tools=[get_weather])
    assert run_pydantic_agent(name, INTRODUCTION, output_type=Person) == Person(name="Ada", age=36)


@pytest.mark.parametrize("name", ["openai:gpt-5.4", "anthropic:claude-sonnet-4-5"])
def test_pydantic_ais_deferred_tools(run_pydantic_agent, get_weather, name):
    from pydantic_ai import Tool

    assert "17" in run_pydantic_agent(name, QUESTION, tools=[Tool(get_weather, defer_loading=True)])


def test_pydantic_ais_own_tool_search(run_pydantic_agent, get_weather):
    from pydantic_ai import Tool
    from pydantic_ai.capabilities import ToolSearch

    options = {"tools": [Tool(get_weather, defer_loading=True)], "capabilities": [ToolSearch(strategy="keywords")]}
    assert "17" in run_pydantic_agent(
        "openai:gpt-5.4", f"Search for a weather tool, then call it. {QUESTION}", **options
    )


@pytest.mark.parametrize("uses_responses", [False, True])
def test_langchain(granite, get_weather, stream, uses_responses):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    options = {"temperature": 0, "streaming": stream, "use_responses_api": uses_responses}
    model, weather = ChatOpenAI(base_url=granite.url, api_key=KEY, model="gpt-4o", **options), tool(get_weather)
    asked = model.bind_tools([weather]).invoke(QUESTION)
    assert "17" in model.bind_tools([weather]).invoke([QUESTION, asked, *map(weather.invoke, asked.tool_calls)]).text
    assert model.with_structured_output(Person).invoke(INTRODUCTION) == Person(name="Ada", age=36)


def test_litellm(granite, get_weather, stream):
    import litellm

    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": get_weather.__doc__, "parameters": parameters}
    messages = [{"role": "user", "content": QUESTION}]

    def ask():
        options = {"tools": [{"type": "function", "function": function}], "temperature": 0, "stream": stream}
        reply = litellm.completion("openai/gpt-4o", messages, api_base=granite.url, api_key=KEY, **options)
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    (call,) = (asked := ask()).tool_calls
    result = get_weather(**json.loads(call.function.arguments))
    messages += [asked, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert "17" in ask().content


def test_instructor(granite, stream):
    import instructor

    client = instructor.from_openai(openai.OpenAI(base_url=granite.url, api_key=KEY))
    options = {"model": "gpt-4o", "messages": [{"role": "user", "content": INTRODUCTION}], "temperature": 0}
    create = client.create_partial if stream else lambda **given: [client.create(**given)]
    assert list(create(response_model=Person, **options))[-1].model_dump() == {"name": "Ada", "age": 36}


def test_outlines(granite, stream):
    import outlines

    model = outlines.from_openai(openai.OpenAI(base_url=granite.url, api_key=KEY), "gpt-4o")
    text = "".join((model.stream if stream else model)(INTRODUCTION, Person, temperature=0))
    assert json.loads(text) == {"name": "Ada", "age": 36}


def run_script(name, server, stream):
    command = ["node", Path(__file__).with_name(name), server.url, KEY, "streamed" if stream else "whole"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_the_npm_package(granite, stream):
    result = run_script("loop.js", granite, stream)
    assert result["cities"] == ["Oslo"] and "17" in result["text"]


def test_vercels_sdk_refers_to_stored_items(granite, stream):
    result = run_script("vercel.js", granite, stream)
    assert result["cities"] == ["Oslo", "Lima"] and "item_reference" in result["itemTypes"]
    assert "17" in result["texts"][0] and "24" in result["texts"][1]
