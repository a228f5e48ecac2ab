"""Mirroring local runs to a ClearML server. And what an agent needs to run one."""
