"""MCP over NATS: the client and the bridge. Internal."""
