"""The `session` commands, and those that register models: their declarations, requests, results and handlers."""
