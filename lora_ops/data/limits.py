"""Defaults that commands need without importing NumPy."""

DEFAULT_MAX_LENGTH = 2048
