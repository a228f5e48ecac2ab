"""From a training request to a run: its settings, its job, and where it runs. Light on imports until it trains."""
