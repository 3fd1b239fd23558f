"""A run's own copy of the user's code. An MCP server's Python loads it, so it needs no library."""
