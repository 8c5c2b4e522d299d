"""The tools of --mcp_server. Importing this package needs the extra `mcp`."""

from coati.agents.mcp.server import McpServer as McpServer
