"""The `optimize` commands: their declarations, requests and results, and a thin handler for each."""
