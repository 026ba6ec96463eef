"""Tools from MCP servers. Only `connection` imports the SDK, which is an extra and slow to load."""
