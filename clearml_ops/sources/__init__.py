"""One interface to tasks and models, and its two implementations."""
