"""Reaching a ClearML server: its settings and its REST API."""
