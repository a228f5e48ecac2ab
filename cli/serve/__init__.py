"""`mlkit serve`: the operations as MCP tools."""
