"""Mirroring local runs to a ClearML server. Only `mirror.py` imports the SDK, in a process of its own."""
