"""The `tasks` and `models` commands: their declarations, requests, results and handlers."""
