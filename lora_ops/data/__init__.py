"""From a file to token ids and a loss mask: source → record → conversation → example."""
