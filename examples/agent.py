"""An agent loop: runs parallel calls concurrently, feeds errors back to the model, and caps its turns."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from typing import Any

from openai import AsyncOpenAI

MAX_TURNS = 6
TEMPERATURES = {"Oslo": -3, "Lima": 24}
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


async def run_agent(question: str, tools: list[Any], run_tool: Callable[[str, dict[str, Any]], Awaitable[str]]) -> str:
    async def answer(call: Any) -> dict[str, str]:
        try:  # the arguments fit the schema, but the tool may still fail
            result = await run_tool(call.function.name, json.loads(call.function.arguments))
        except Exception as error:
            result = f"Error: {error}"
        print(f"{call.function.name} {call.function.arguments} -> {result}")
        return {"role": "tool", "tool_call_id": call.id, "content": result}

    messages: list[Any] = [{"role": "user", "content": question}]
    url = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
    async with AsyncOpenAI(base_url=url, api_key=os.environ.get("OPENAI_API_KEY", "unused")) as client:
        for turn in range(1, MAX_TURNS + 1):
            reply = await client.chat.completions.create(
                model="tooljig",
                messages=messages,
                tools=[{"type": "function", "function": tool} for tool in tools],
                tool_choice="none" if turn == MAX_TURNS else "auto",  # the last turn has to answer
                temperature=0,
            )
            message = reply.choices[0].message
            if not message.tool_calls:
                break
            messages += [message, *await asyncio.gather(*map(answer, message.tool_calls))]
    return message.content or ""


async def get_weather(name: str, arguments: dict[str, Any]) -> str:
    if arguments["city"] not in TEMPERATURES:
        raise LookupError(f"there is no station in {arguments['city']}")
    return json.dumps({"celsius": TEMPERATURES[arguments["city"]]})


if __name__ == "__main__":
    print(asyncio.run(run_agent("What is the weather in Oslo, in Lima and in Atlantis?", [WEATHER], get_weather)))
