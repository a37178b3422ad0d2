"""The agent of agent.py, over the tools of an MCP server. Needs the `mcp` package."""

import asyncio
import sys
from pathlib import Path
from typing import Any

from agent import run_agent
from mcp import ClientSession, StdioServerParameters, stdio_client
from mcp.types import TextContent


async def main() -> None:
    server = StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))])
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        listed = (await session.list_tools()).tools
        tools = [{"name": t.name, "description": t.description, "parameters": t.input_schema} for t in listed]

        async def run_tool(name: str, arguments: dict[str, Any]) -> str:
            result = await session.call_tool(name, arguments)
            return "\n".join(part.text for part in result.content if isinstance(part, TextContent))

        print(await run_agent("How many umbrellas are in stock?", tools, run_tool))


asyncio.run(main())
