"""Tasks and models, from a ClearML server or the local store; and sending runs to a server."""

__all__: list[str] = []
