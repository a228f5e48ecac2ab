"""What writes a reply: a local model, or an OpenAI-compatible endpoint."""
