"""One module for each model family, with a `describe(config) -> ModelSpec`."""
