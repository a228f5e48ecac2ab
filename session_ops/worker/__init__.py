"""The process that keeps models and their caches warm between calls."""
