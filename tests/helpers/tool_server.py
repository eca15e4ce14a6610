"""A real MCP server. It notes its process id in `servers`, and each refund in `refunds`."""

import asyncio
import os
import sys
from pathlib import Path


def workbench(**options):
    from autogen_ext.tools.mcp import McpWorkbench, StdioServerParams

    options.setdefault("read_timeout_seconds", 30)
    command = StdioServerParams(command=sys.executable, args=[__file__], cwd=".", **options)
    return McpWorkbench(command)


def servers():
    return list(map(int, Path("servers").read_text().split()))


def note(name, value):
    with open(name, "a") as file:
        print(value, file=file)


if __name__ == "__main__":
    from mcp.server.fastmcp import FastMCP

    server = FastMCP(log_level="ERROR")

    @server.tool()
    async def refund(order: str = "A1") -> str:
        """Refund an order."""
        note("refunds", order)
        while os.path.exists("closed"):
            await asyncio.sleep(0.01)
        return f"Refunded {order}."

    note("servers", os.getpid())
    server.run()
