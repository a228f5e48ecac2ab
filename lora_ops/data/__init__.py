"""From files to token ids and a loss mask: source → record → row → example."""
