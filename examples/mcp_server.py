"""A small MCP server on stdio, for mcp_agent.py."""

from mcp.server import MCPServer

server = MCPServer("warehouse")


@server.tool()
def count_stock(product: str) -> str:
    """Count how many units of a product are in stock."""
    return f"{42 if 'umbrella' in product.lower() else 0} units"


if __name__ == "__main__":
    server.run()
